// RUN: kcompile-opt %s -p cpu-group-scatters | filecheck %s

host.func @wide_rows(%dst: !tensor.of<i64[E], cpu>, %rows: !tensor.of<f32[E, 64], cpu>) hints(E = 1000000) {
  %sums = loops.nest (add from 0.0) : !tensor.of<f32[100000, 64], cpu> {
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 100000
      loops.for %f < 64 {
        %element = loops.read %rows[%e, %f]
        loops.update 0[%row, %f], %element
      }
    }
  }
  host.return %sums
}
// CHECK-LABEL: @wide_rows
// CHECK:      %[[OFFSETS:.*]], %[[ORDER:.*]] = loops.group raise
// CHECK:      loops.nest (set) : !tensor.of<f32[100000, 64], cpu>
// CHECK-NEXT:   loops.for %[[ROW:.*]] < 100000
// CHECK:          loops.read %[[OFFSETS]][%[[ROW]] + 1]
// CHECK:          loops.fold (add) %[[K:.*]] < E from
// CHECK-NEXT:       loops.read %[[ORDER]][%[[K]]]

host.func @a_small_histogram(%dst: !tensor.of<i64[E], cpu>) hints(E = 1000000) {
  %counts = loops.nest (add from 0) : !tensor.of<i64[256], cpu> {
    %one = loops.constant 1 : i64
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %bin = loops.bound raise %key < 256
      loops.update 0[%bin], %one
    }
  }
  host.return %counts
}
// CHECK-LABEL: @a_small_histogram
// CHECK-NEXT: loops.nest (add from 0)
