// RUN: kcompile-opt %s | kcompile-opt --print-op-generic | kcompile-opt | filecheck %s

host.func @on_a_cpu(%dst: !tensor.of<i64[E], cpu>, %w: !tensor.of<f32[E], cpu>) {
  %y, %z = loops.nest (add from 0.0, max from 0.0) : !tensor.of<f32[64], cpu>, !tensor.of<f32[], cpu> attributes {
      schedule = #schedule.kernel<brief, results = [<wide, store = private>, <store = private>], threads = div(E, 99)>} {
    loops.for %e < E attributes {schedule = #schedule.loop<threads = static, lanes = 16, tail = masked, team = 1>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      %weight = loops.read %w[%e] {schedule = #schedule.op<way = apart>}
      loops.update 0[%row], %weight {schedule = #schedule.op<way = runs>}
      loops.update 1[], %weight {schedule = #schedule.op<held = 1>}
    }
  }
  host.return %y, %z
}
// Fields are printed in one order, and without their defaults.
// CHECK:      #schedule.kernel<threads = div(E, 99), results = [<store = private, wide>, <store = private>], brief>
// CHECK-NEXT: #schedule.loop<threads = static, lanes = 16, tail = masked>
// CHECK:      loops.read %w[%e] {schedule = #schedule.op<way = apart>}
// CHECK-NEXT: loops.update 0[%row], %weight {schedule = #schedule.op<way = runs>}
// CHECK-NEXT: loops.update 1[], %weight {schedule = #schedule.op<held = 1>}

// Every digit of the loop's variable is in some coordinate, so no two threads meet.
host.func @on_a_gpu(%x: !tensor.of<f32[N, M], cuda>) {
  %y = loops.nest (add from %x) : !tensor.of<f32[N, M], cuda> attributes {
      schedule = #schedule.kernel<block = 256, multiples = [<symbol = M, factor = 4>]>} {
    %one = loops.constant 1.0 : f32
    loops.for %i < N * M attributes {schedule = #schedule.loop<threads = grid, lanes = 4>} {
      loops.update 0[div(%i, M), mod(%i, M)], %one
    }
  }
  host.return %y
}
// CHECK: #schedule.kernel<block = 256, multiples = [<symbol = M, factor = 4>]>

// The positions that a sort gives need no check.
host.func @given(%keys: !tensor.of<i64[E], cpu>) {
  %offsets, %order = loops.group raise %keys : !tensor.of<i64[11], cpu>, !tensor.of<i64[E], cpu>
  loops.nest () {
    loops.for %k < E {
      %position = loops.read %order[%k]
      %e = loops.bound given %position < E
    }
  }
  host.return
}
// CHECK: loops.bound given %position < E
