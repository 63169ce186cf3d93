// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = scatter.gather (i < 4) %x[k] with k = raise %x[i] < 4 : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: an index must be an integer

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>, %ids: !tensor.of<i64[2], cpu>) {
  %y = scatter.gather (i < 2) %x[k] with k = trust %ids[i] < 4 : !tensor.of<f32[2], cpu>
  host.return
}
// CHECK: unknown mode 'trust'

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>, %ids: !tensor.of<i64[2], cpu>) {
  %y = scatter.gather (i < 2) %x[k] with k = raise %ids[k] < 4 : !tensor.of<f32[2], cpu>
  host.return
}
// CHECK: a coordinate uses a variable that is not declared before it

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>, %ids: !tensor.of<i64[2], cpu>) {
  %y = scatter.gather (i < 2) %x[i] if %ids[i] : !tensor.of<f32[2], cpu>
  host.return
}
// CHECK: a mask must be a bool

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>, %ids: !tensor.of<i64[2], cpu>) {
  %y = scatter.gather (i < 2) %x[k] with k = raise %ids[i] < 4 : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: the result of a gather has the sizes of its domain

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = scatter.update xor (i < 4) %x[i] from %x[i] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: unknown combiner 'xor'

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = scatter.update add (i < 2) %x[i] from %x[i] : !tensor.of<f32[2], cpu>
  host.return
}
// CHECK: a scatter keeps the sizes of its base

// -----

host.func @f(%m: !tensor.of<bool[4], cpu>) {
  %y = scatter.nonzero %m : !tensor.of<i32[2], cpu>
  host.return
}
// CHECK: positions are one row of i64

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f32[5, 4], cpu>
  host.return
}
// CHECK: the result must have a sparse layout

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f32[5, 4], cpu, sparse_csr>
  host.return
}
// CHECK: sparse_csr takes values, then integer tensors of ranks [1, 1]

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f64[5, 4], cpu, sparse_coo>
  host.return
}
// CHECK: a sparse tensor has the dtype of its values

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f32[5, 4], "cuda:0", sparse_coo>
  host.return
}
// CHECK: a sparse tensor is on the device of its parts

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %y = scatter.spmm add %x, %x : !tensor.of<f32[4, 3], cpu>
  host.return
}
// CHECK: the matrix must come from scatter.sparse

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f32[5, 4], cpu, sparse_coo>
  %y = scatter.spmm max %a, %x : !tensor.of<f32[5, 3], cpu>
  host.return
}
// CHECK: sparse_coo has no product that combines by max

// -----

host.func @f(%v: !tensor.of<f32[2], cpu>, %ids: !tensor.of<i64[2, 2], cpu>, %x: !tensor.of<f32[4, 3], cpu>) {
  %a = scatter.sparse %v, %ids : !tensor.of<f32[5, 4], cpu, sparse_coo>
  %y = scatter.spmm add %a, %x : !tensor.of<f32[4, 3], cpu>
  host.return
}
// CHECK: the sizes do not multiply
