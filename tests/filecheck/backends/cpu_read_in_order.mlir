// RUN: kcompile-opt %s -p cpu-group-scatters,cpu-read-in-order | filecheck %s

host.func @one_other_index(%src: !tensor.of<i64[E], cpu>, %dst: !tensor.of<i64[E], cpu>, %x: !tensor.of<f32[9000, 64], cpu>) hints(E = 100000) {
  %sums = loops.nest (add from 0.0) : !tensor.of<f32[9000, 64], cpu> {
    loops.for %e < E {
      %to = loops.read %dst[%e]
      %row = loops.bound raise %to < 9000
      %from = loops.read %src[%e]
      %other = loops.bound wrap %from < 9000
      loops.for %f < 64 {
        %own = loops.read %x[%row, %f]
        %theirs = loops.read %x[%other, %f]
        %product = loops.apply mul(%own, %theirs) : f32
        loops.update 0[%row, %f], %product
      }
    }
  }
  host.return %sums
}
// CHECK-LABEL: @one_other_index
// CHECK:      %{{.*}}, %[[COLUMNS:.*]] = loops.group raise %{{.*}} carrying
// CHECK:      loops.for %[[ROW:.*]] < 9000
// CHECK:        loops.read %x[%[[ROW]],
// CHECK-NEXT:   loops.fold (add) %[[K:.*]] < E from
// CHECK-NEXT:     %[[FROM:.*]] = loops.read %[[COLUMNS]][%[[K]]]
// CHECK-NEXT:     loops.bound wrap %[[FROM]] < 9000

host.func @rows_of_edges_and_a_shorter_table(%dst: !tensor.of<i64[E], cpu>, %rows: !tensor.of<f32[E, 64], cpu>, %w: !tensor.of<f32[50], cpu>) hints(E = 100000) {
  %sums = loops.nest (add from 0.0) : !tensor.of<f32[9000, 64], cpu> {
    loops.for %e < E {
      %to = loops.read %dst[%e]
      %row = loops.bound raise %to < 9000
      %entry = loops.bound raise %to < 50
      %weight = loops.read %w[%entry]
      loops.for %f < 64 {
        %element = loops.read %rows[%e, %f]
        %product = loops.apply mul(%weight, %element) : f32
        loops.update 0[%row, %f], %product
      }
    }
  }
  host.return %sums
}
// CHECK-LABEL: @rows_of_edges_and_a_shorter_table
// CHECK-NOT:  carrying
// CHECK:      loops.fold (add)
// CHECK:        loops.bound raise %{{.*}} < 50
