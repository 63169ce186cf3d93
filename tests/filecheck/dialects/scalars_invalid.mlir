// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

%x = host.alloc : !tensor.of<f32[-1], cpu>
// CHECK: a size cannot be negative

// -----

%x = host.alloc : !tensor.of<f32[2, 2], cpu, strides [1]>
// CHECK: a tensor has one stride for each dimension

// -----

%x = host.alloc : !tensor.of<f32[div(N, 0)], cpu>
// CHECK: a divisor must be positive

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%n = loops.constant 1 : i64
%v = loops.read %x[%n]
// CHECK: a coordinate may use only loop variables and results of loops.bound

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%v = loops.read %x[0, 0]
// CHECK: an access needs one coordinate for each dimension

// -----

%x = host.alloc : !tensor.of<f32[4], cpu, sparse_coo>
%v = loops.read %x[0]
// CHECK: kernels access only strided tensors

// -----

%x = host.alloc : !tensor.of<c64[4], cpu>
%v = loops.read %x[0]
// CHECK: expected a tensor of a dtype that kernels compute on

// -----

%n = loops.constant 1 : i64
%i = loops.bound trust %n < 4
// CHECK: unknown mode 'trust'

// -----

%n = loops.constant 1 : i32
%i = loops.bound raise %n < 4
// CHECK: indices are compared at 64 bits

// -----

%x = loops.constant 1.0 : !tensor.of<f32[4], cpu>
// CHECK: a constant must be a scalar

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%v = loops.apply neg(%x) : f32
// CHECK: a function takes scalars

// -----

%f = loops.constant 1.0 : f32
%v = loops.apply cube(%f) : f32
// CHECK: unknown function 'cube'

// -----

%f = loops.constant 1.0 : f32
%v = loops.apply add(%f) : f32
// CHECK: add takes 2 operands, not 1

// -----

%f = loops.constant 1.0 : f32
%v = loops.apply select(%f, %f, %f) : f32
// CHECK: the condition of select must be a bool

// -----

%f = loops.constant 1.0 : f32
%n = loops.constant 1 : i64
%v = loops.apply add(%f, %n) : f32
// CHECK: the operands of add must share one dtype, not f32, i64

// -----

%h = loops.constant 1.0 : f16
%v = loops.apply exp(%h) : f16
// CHECK: exp is not defined on f16

// -----

%f = loops.constant 1.0 : f32
%v = loops.apply lt(%f, %f) : f32
// CHECK: lt of f32 cannot give f32

// -----

%f = loops.constant 1.0 : f32
%v = loops.apply bitcast(%f) : i64
// CHECK: bitcast of f32 cannot give i64

// -----

%b = loops.constant true : i1
%n = loops.constant 1 : i64
%v = loops.check %n, %b else panic "no"(%n, %n)
// CHECK: unknown error 'panic'
