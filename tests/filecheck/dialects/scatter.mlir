// RUN: kcompile-opt %s | kcompile-opt | filecheck %s

host.func @dense(%x: !tensor.of<f32[N, 4], cpu>, %ids: !tensor.of<i64[E], cpu>, %keep: !tensor.of<bool[E], cpu>) {
  %rows = scatter.gather (i < E, j < 4) %x[k, j] with k = wrap %ids[i] < N : !tensor.of<f32[E, 4], cpu>
  %sums = scatter.update add (i < E, j < 4) %x[k, j] from %rows[i, j] with k = raise %ids[i] < N if %keep[i] : !tensor.of<f32[N, 4], cpu>
  %kept = scatter.nonzero %keep : !tensor.of<i64[U], cpu>
  host.return %sums, %kept
}
// CHECK:      host.func @dense(%x: !tensor.of<f32[N, 4], cpu>, %ids: !tensor.of<i64[E], cpu>, %keep: !tensor.of<bool[E], cpu>) {
// CHECK-NEXT:   %rows = scatter.gather (i < E, j < 4) %x[k, j] with k = wrap %ids[i] < N : !tensor.of<f32[E, 4], cpu>
// CHECK-NEXT:   %sums = scatter.update add (i < E, j < 4) %x[k, j] from %rows[i, j] with k = raise %ids[i] < N if %keep[i] : !tensor.of<f32[N, 4], cpu>
// CHECK-NEXT:   %kept = scatter.nonzero %keep : !tensor.of<i64[U], cpu>
// CHECK-NEXT:   host.return %sums, %kept
// CHECK-NEXT: }

host.func @sparse(%values: !tensor.of<f32[E], cpu>, %rows: !tensor.of<i32[M + 1], cpu>, %columns: !tensor.of<i32[E], cpu>, %x: !tensor.of<f32[N, 4], cpu>) {
  %a = scatter.sparse %values, %rows, %columns : !tensor.of<f32[M, N], cpu, sparse_csr>
  %y = scatter.spmm max %a, %x : !tensor.of<f32[M, 4], cpu>
  host.return %y
}
// CHECK:      host.func @sparse(%values: !tensor.of<f32[E], cpu>, %rows: !tensor.of<i32[M + 1], cpu>, %columns: !tensor.of<i32[E], cpu>, %x: !tensor.of<f32[N, 4], cpu>) {
// CHECK-NEXT:   %a = scatter.sparse %values, %rows, %columns : !tensor.of<f32[M, N], cpu, sparse_csr>
// CHECK-NEXT:   %y = scatter.spmm max %a, %x : !tensor.of<f32[M, 4], cpu>
// CHECK-NEXT:   host.return %y
// CHECK-NEXT: }
