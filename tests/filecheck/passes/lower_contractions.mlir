// RUN: kcompile-opt %s -p lower-contractions | filecheck %s
// RUN: kcompile-opt %s | kcompile-opt | filecheck %s --check-prefix=SAME

// A wide product is a library call. Its view of the weights lies as they do, and so needs no copy.
// CHECK-LABEL: @wide
// CHECK: %[[W:.*]] = tensor.view (i, j) %w[j, i + 64] : !tensor.of<f32[64, 32], cpu, strides [1, 64]>
// CHECK: host.call "aten.addmm.default"(%b, %x, %[[W]])
// SAME: tensor.contract (i, j, k < 64) %x[i, k] * %w[j, k + 64] + %b : !tensor.of<f32[E, 32], cpu>
host.func @wide(%x: !tensor.of<f32[E, 64], cpu>, %w: !tensor.of<f32[32, 128], cpu>, %b: !tensor.of<f32[32], cpu>) {
  %y = tensor.contract (i, j, k < 64) %x[i, k] * %w[j, k + 64] + %b : !tensor.of<f32[E, 32], cpu>
  host.return %y
}

// Points times a rotation fuse with what is around them.
// CHECK-LABEL: @thin
// CHECK-NOT: host.call
// CHECK: loops.fold (add) %{{.*}} < 3 : f64
host.func @thin(%x: !tensor.of<f64[N, 3], cpu>, %r: !tensor.of<f64[3, 3], cpu>) {
  %y = tensor.contract (i, j, k < 3) %x[i, k] * %r[j, k] : !tensor.of<f64[N, 3], cpu>
  host.return %y
}

// CHECK-LABEL: @batched
// CHECK: host.call "aten.bmm.default"(%x, %y)
host.func @batched(%x: !tensor.of<f32[B, 16, 32], cpu>, %y: !tensor.of<f32[B, 32, 16], cpu>) {
  %z = tensor.contract (b, i, j, k < 32) %x[b, i, k] * %y[b, k, j] : !tensor.of<f32[B, 16, 16], cpu>
  host.return %z
}
