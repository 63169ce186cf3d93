// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

host.func @f(%x: !tensor.of<f16[4, 4], cpu>) {
  %y = tensor.contract (i, j, k < 4) %x[i, k] * %x[k, j] : !tensor.of<f16[4, 4], cpu>
  host.return
}
// CHECK: a contraction is of f32 or f64

// -----

host.func @f(%x: !tensor.of<f32[4, 4], cpu>) {
  %y = tensor.contract (i, j, k < 4) %x[j, k] * %x[k, j] : !tensor.of<f32[4, 4], cpu>
  host.return
}
// CHECK: the left factor has no column, and the right one no row

// -----

host.func @f(%x: !tensor.of<f32[4, 4], cpu>, %b: !tensor.of<f32[3], cpu>) {
  %y = tensor.contract (i, j, k < 4) %x[i, k] * %x[k, j] + %b : !tensor.of<f32[4, 4], cpu>
  host.return
}
// CHECK: an addend of sizes [3] does not broadcast to [4, 4]
