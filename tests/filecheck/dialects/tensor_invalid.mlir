// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

host.func @f(%x: !tensor.of<c64[4], cpu>) {
  %y = tensor.reshape %x : !tensor.of<c64[2, 2], cpu>
  host.return
}
// CHECK: this op takes and gives strided tensors of the dtypes that kernels compute on

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.reshape %x : !tensor.of<f64[2, 2], cpu>
  host.return
}
// CHECK: tensor.reshape keeps the dtype

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.reshape %x : !tensor.of<f32[5], cpu>
  host.return
}
// CHECK: a reshape keeps the number of elements

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.map (%a = %x) : !tensor.of<f32[5], cpu> {
    tensor.yield %a
  }
  host.return
}
// CHECK: an operand of sizes [4] does not broadcast to [5]

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.map (%a = %x) : !tensor.of<f64[4], cpu> {
    tensor.yield %a
  }
  host.return
}
// CHECK: a map yields one element of its result

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.map () : !tensor.of<f32[4], cpu> {
    %a = loops.read %x[0]
    tensor.yield %a
  }
  host.return
}
// CHECK: the body of a map computes on scalars alone

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = "tensor.map"(%x) ({
  ^bb0(%a: f64):
    tensor.yield %a
  }) : (!tensor.of<f32[4], cpu>) -> !tensor.of<f64[4], cpu>
  host.return
}
// CHECK: the body of a map takes one element of each operand

// -----

host.func @f(%n: i64) {
  %y = tensor.map (%a = %n) : !tensor.of<i64[4], cpu> {
    tensor.yield %a
  }
  host.return
}
// CHECK: expected tensors of dtypes that kernels compute on

// -----

host.func @f() {
  %y = tensor.iota along 0 : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: coordinates are i64

// -----

host.func @f() {
  %y = tensor.iota along 1 : !tensor.of<i64[4], cpu>
  host.return
}
// CHECK: there is no dimension 1

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.view (i) %x[i, i] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: an access needs one coordinate for each dimension

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.view (i, j) %x[j] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: a coordinate uses a variable that is not declared before it

// -----

host.func @f(%x: !tensor.of<f32[4, 2], cpu>) {
  %y = tensor.concat %x, %x along 0 : !tensor.of<f32[8, 3], cpu>
  host.return
}
// CHECK: the pieces must have the result's sizes in every other dimension

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.concat %x, %x along 0 : !tensor.of<f32[9], cpu>
  host.return
}
// CHECK: the pieces must fill the result

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.insert %x into %x[0] : !tensor.of<f32[5], cpu>
  host.return
}
// CHECK: an insert keeps the sizes of its base

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.insert %x into %x[0, 0] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: the piece, the starts and the steps must have the rank of the base

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.insert %x into %x[0] steps [0] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: a step must be positive

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.insert %x into %x[1] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: the piece must lie inside the base

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.reduce xor %x over [0] : !tensor.of<f32[], cpu>
  host.return
}
// CHECK: unknown combiner 'xor'

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.reduce add %x over [0, 0] : !tensor.of<f32[], cpu>
  host.return
}
// CHECK: a reduction names dimensions of its operand, each once

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.reduce add %x over [0] : !tensor.of<f32[4], cpu>
  host.return
}
// CHECK: the result must have sizes [] or [1]

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = tensor.scan add %x along 0 : !tensor.of<f32[3], cpu>
  host.return
}
// CHECK: a scan keeps the sizes
