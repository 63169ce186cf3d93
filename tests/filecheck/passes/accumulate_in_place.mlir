// RUN: kcompile-opt %s -p accumulate-in-place | filecheck %s

host.func @totals(%go: i1, %rows: !tensor.of<i64[3], cpu>, %x: !tensor.of<f32[100], cpu>) {
  %zeros = loops.nest (set) : !tensor.of<f32[100], cpu> {
    %zero = loops.constant 0.0 : f32
    loops.for %i < 100 {
      loops.update 0[%i], %zero
    }
  }
  %a, %b = host.while %go (%total = %zeros, %other = %x) : !tensor.of<f32[100], cpu>, !tensor.of<f32[100], cpu> {
    %part, %twin = host.if %go : !tensor.of<f32[100], cpu>, !tensor.of<f32[100], cpu> {
      host.yield %zeros, %zeros
    } else {
      %ones = loops.nest (add from %zeros) : !tensor.of<f32[100], cpu> {
        %one = loops.constant 1.0 : f32
        loops.for %e < 3 {
          %key = loops.read %rows[%e]
          %row = loops.bound raise %key < 100
          loops.update 0[%row], %one
        }
      }
      host.yield %ones, %zeros
    }
    %next = loops.nest (set) : !tensor.of<f32[100], cpu> {
      loops.for %i < 100 {
        %old = loops.read %total[%i]
        %new = loops.read %part[%i]
        %sum = loops.apply add(%old, %new) : f32
        loops.update 0[%i], %sum
      }
    }
    %may_hold_negative_zeros = loops.nest (set) : !tensor.of<f32[100], cpu> {
      loops.for %i < 100 {
        %old = loops.read %other[%i]
        %new = loops.read %twin[%i]
        %sum = loops.apply add(%old, %new) : f32
        loops.update 0[%i], %sum
      }
    }
    host.yield %go, %next, %may_hold_negative_zeros
  }
  host.return %a, %b
}
// CHECK:      %part, %twin = host.if
// CHECK-NEXT:   host.yield %total, %zeros
// CHECK-NEXT: } else {
// CHECK-NEXT:   loops.nest (add from %total)
// CHECK:      host.yield %go, %part, %may_hold_negative_zeros
