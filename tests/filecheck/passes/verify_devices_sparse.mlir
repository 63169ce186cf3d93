// RUN: kcompile-opt %s -p 'verify-devices{target="cuda:0"}' --split-input-file --verify-diagnostics | filecheck %s --check-prefixes=CHECK,CUDA
// RUN: kcompile-opt %s -p 'verify-devices{target="cpu"}' --split-input-file --verify-diagnostics | filecheck %s --check-prefixes=CHECK,CPU
// addmm(dense, sparse, dense) on every mix of devices, for each target.

// CPU: host.func @sparse_coo_on_cpu
// CUDA: addmm would compute on cpu
host.func @sparse_coo_on_cpu(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], cpu, sparse_coo>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_coo) is on cpu, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], cpu, sparse_coo>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_coo) is on cuda:0, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_coo>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_coo) is on cuda:0, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_coo>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_coo) is on cpu, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], cpu, sparse_coo>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_coo) is on cpu, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], cpu, sparse_coo>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_coo) is on cuda:0, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_coo>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CUDA: host.func @sparse_coo_on_cuda
// CPU: addmm would compute on cuda:0
host.func @sparse_coo_on_cuda(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_coo>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CPU: host.func @sparse_csr_on_cpu
// CUDA: addmm would compute on cpu
host.func @sparse_csr_on_cpu(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], cpu, sparse_csr>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_csr) is on cpu, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], cpu, sparse_csr>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_csr) is on cuda:0, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_csr>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cpu, a (sparse_csr) is on cuda:0, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], cpu>, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_csr>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_csr) is on cpu, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], cpu, sparse_csr>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_csr) is on cpu, x is on cuda:0
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], cpu, sparse_csr>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}

// -----

// CHECK: bias is on cuda:0, a (sparse_csr) is on cuda:0, x is on cpu
host.func @mixed(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_csr>, %x: !tensor.of<f32[3, 2], cpu>) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], cpu>
  host.return %y
}

// -----

// CUDA: host.func @sparse_csr_on_cuda
// CPU: addmm would compute on cuda:0
host.func @sparse_csr_on_cuda(%bias: !tensor.of<f32[2], "cuda:0">, %a: !tensor.of<f32[3, 3], "cuda:0", sparse_csr>, %x: !tensor.of<f32[3, 2], "cuda:0">) {
  %y = host.call "aten.addmm.default"(%bias, %a, %x) : !tensor.of<f32[3, 2], "cuda:0">
  host.return %y
}
