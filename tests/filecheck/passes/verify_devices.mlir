// RUN: kcompile-opt %s -p 'verify-devices{target="cuda:0"}' --split-input-file --verify-diagnostics | filecheck %s

// A CPU argument may be viewed and moved, and a CPU scalar may be read.
// CHECK-LABEL: host.func @moved
host.func @moved(%x: !tensor.of<f32[3], "cuda:0">, %y: !tensor.of<f32[4], cpu>, %rate: !tensor.of<f32[], cpu>) {
  %tail = tensor.view (i) %y[i + 1] : !tensor.of<f32[3], cpu>
  %near = host.call "aten._to_copy.default"(%tail, set device = device("cuda:0")) : !tensor.of<f32[3], "cuda:0">
  %number = host.item %rate : f64
  %sum = host.call "aten.add.Tensor"(%x, %near, set alpha = %number) : !tensor.of<f32[3], "cuda:0">
  host.return %sum
}

// -----

// CHECK: DeviceError: addmm needs its operands on one device
// CHECK-NEXT: model.py:14
// CHECK-NEXT: bias is on cpu, adjacency (sparse_csr) is on cpu, x is on cuda:0
// CHECK-NEXT: Move bias and adjacency with .to("cuda:0").
host.func @library_call(
  %bias: !tensor.of<f32[2], cpu>, %adjacency: !tensor.of<f32[3, 3], cpu, sparse_csr>, %x: !tensor.of<f32[3, 2], "cuda:0">
) {
  %0 = host.call "aten.addmm.default"(%bias, %adjacency, %x) : !tensor.of<f32[3, 2], "cuda:0"> loc("model.py":14:0)
  host.return %0
}

// -----

// A generated op is held to the same rule, inside a branch too, and a second GPU is another device.
// CHECK: DeviceError: this operation needs its operands on one device
// CHECK-NEXT: x is on cuda:0, y is on cuda:1
host.func @generated(%flag: i1, %x: !tensor.of<f32[3], "cuda:0">, %y: !tensor.of<f32[3], "cuda:1">) {
  %0 = host.if %flag : !tensor.of<f32[3], "cuda:0"> {
    %product = tensor.map (%a = %x, %b = %y) : !tensor.of<f32[3], "cuda:0"> {
      %c = loops.apply mul(%a, %b) : f32
      tensor.yield %c
    }
    host.yield %product
  } else {
    host.yield %x
  }
  host.return %0
}

// -----

// A view does not hide the argument behind it.
// CHECK: DeviceError: this operation would compute on cpu, but the target is cuda:0
// CHECK-NEXT: x is on cpu
host.func @off_target(%x: !tensor.of<f32[4], cpu>) {
  %tail = tensor.view (i) %x[i + 1] : !tensor.of<f32[3], cpu>
  %0 = tensor.reduce add %tail over [0] : !tensor.of<f32[], cpu>
  host.return %0
}
