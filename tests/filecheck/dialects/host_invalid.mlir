// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

"host.func"() <{sym_name = "f", names = ["x"], size_hints = {}}> ({
  host.return
}) : () -> ()
// CHECK: each argument needs one name

// -----

host.func @f(%x: f32) {
  host.return
}
// CHECK: a function takes tensors, i1, i64 and f64

// -----

host.func @f() {
  host.yield
}
// CHECK: a function ends with host.return

// -----

%b = loops.constant true : i1
%x = host.alloc : !tensor.of<f32[4], cpu>
%keys = host.alloc : !tensor.of<i64[4], cpu>
%y = host.if %b : !tensor.of<f32[4], cpu> {
  host.yield %x
} else {
  host.yield %keys
}
// CHECK: both branches must yield the dtypes, ranks and devices of the results

// -----

%b = loops.constant true : i1
%x = host.alloc : !tensor.of<f32[4], cpu>
%y = host.while %b (%c = %x) : !tensor.of<f32[5], cpu> {
  host.yield %b, %c
}
// CHECK: a while starts with the types that it carries

// -----

%b = loops.constant true : i1
%x = host.alloc : !tensor.of<f32[4], cpu>
%y = host.while %b (%c = %x) : !tensor.of<f32[4], cpu> {
  host.yield %c
}
// CHECK: a while yields a condition, then values of the types that it carries

// -----

host.call "aten.mm"()
// CHECK: a callee is spelled namespace.op.overload

// -----

%n = host.number "builtins.print"(1) : i64
// CHECK: unknown function 'builtins.print'

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%n = host.number "operator.neg"(%x) : f64
// CHECK: host.number takes numbers and gives one

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%n = host.item %x : f64
// CHECK: only a tensor of one element has an item

// -----

%x = host.alloc : !tensor.of<f32[], cpu>
%n = host.item %x : f32
// CHECK: an item is an i1, an i64 or an f64

// -----

%n = loops.constant 1 : i64
host.bind N + 1 = %n
// CHECK: only a symbol can be bound

// -----

%b = loops.constant true : i1
host.require %b else panic "no"()
// CHECK: unknown error 'panic'

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  %y = host.alloc : !tensor.of<f32[4], cpu>
  host.write %y, %x
  host.return
}
// CHECK: only a function can write, and only to its arguments

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>, %y: !tensor.of<f32[5], cpu>) {
  host.write %x, %y
  host.return
}
// CHECK: a write keeps dtype, sizes and device

// -----

host.func @f(%x: !tensor.of<f32[4], cpu>) {
  host.write %x, %x
  host.wait
  host.return
}
// CHECK: writes come last

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%y = host.view %x from 0 : !tensor.of<i32[4], cpu>
// CHECK: a view keeps its base's dtype

// -----

host.launch @k into () {
  host.wait
}
// CHECK: a launch holds exactly one kernel

// -----

host.launch @k into () {
  %y = loops.nest (set from 0.0) : !tensor.of<f32[4], cpu> {}
}
// CHECK: a launch needs one buffer for each result

// -----

%x = host.alloc : !tensor.of<f32[4], cpu, strides [2]>
host.launch @k into (%x) {
  %y = loops.nest (set from 0.0) : !tensor.of<f32[4], cpu> {}
}
// CHECK: a buffer must lie in memory like its result

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%other = host.alloc : !tensor.of<f32[4], cpu>
host.launch @k into (%x) {
  %y = loops.nest (set from %other) : !tensor.of<f32[4], cpu> {}
}
// CHECK: a result must start from its own buffer

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
host.check
// CHECK: a check must directly follow a launch or a library call
