// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

%y = loops.nest (set, set) : !tensor.of<f32[4], cpu> {}
// CHECK: each result needs one combiner

// -----

%y = loops.nest (xor from 0) : !tensor.of<i64[4], cpu> {}
// CHECK: unknown combiner 'xor'

// -----

%y = loops.nest (add) : !tensor.of<f32[4], cpu> {}
// CHECK: a result that accumulates needs a start

// -----

%x = host.alloc : !tensor.of<f32[4], cpu>
%y = loops.nest (add from %x) : !tensor.of<f32[5], cpu> {}
// CHECK: a result and its start must have the same dtype and sizes

// -----

loops.for %i < 4 {
  loops.for %j < %i {}
}
// CHECK: an extent cannot depend on an index

// -----

%f = loops.constant 1.0 : f32
%v = loops.fold (add, max) %i < 4 : f32 {
  loops.yield %f
}
// CHECK: each result needs one combiner

// -----

%f = loops.constant 1.0 : f32
%v = loops.fold (set) %i < 4 : f32 {
  loops.yield %f
}
// CHECK: unknown combiner

// -----

%f = loops.constant 1.0 : f32
%v = loops.fold (add) %i < 4 : f64 {
  loops.yield %f
}
// CHECK: a fold yields its result types

// -----

%h = loops.constant 1.0 : f16
%v = loops.fold (add) %i < 4 : f16 {
  loops.yield %h
}
// CHECK: a fold cannot accumulate in f16 or bf16

// -----

%f = loops.constant 1.0 : f32
loops.for %i < 4 {
  %v = loops.scan set %f
}
// CHECK: unknown combiner

// -----

%f = loops.constant 1.0 : f32
%v = loops.scan add %f
// CHECK: a scan must stand directly in a loops.for

// -----

%f = loops.constant 1.0 : f32
%b = loops.constant true : i1
%v = "loops.while"(%f) ({
^body(%c: f32):
  loops.yield %b, %c
}) : (f32) -> f64
// CHECK: a while keeps the types that it carries

// -----

%f = loops.constant 1.0 : f32
%v = loops.while (%c = %f) {
  loops.yield %c
}
// CHECK: a while yields a condition and the next values

// -----

%f = loops.constant 1.0 : f32
%y = loops.nest (set) : !tensor.of<f32[4], cpu> {
  %v = loops.fold (add) %i < 4 : f32 {
    loops.update 0[%i], %f
    loops.yield %f
  }
}
// CHECK: an update must stand in a nest, outside any fold or while

// -----

%f = loops.constant 1.0 : f32
%y = loops.nest (set) : !tensor.of<f32[4], cpu> {
  loops.update 1[0], %f
}
// CHECK: the nest has no result 1

// -----

%n = loops.constant 1 : i64
%y = loops.nest (set) : !tensor.of<f32[4], cpu> {
  loops.update 0[0], %n
}
// CHECK: the value must have its result's dtype

// -----

%f = loops.constant 1.0 : f32
%keys = host.alloc : !tensor.of<i64[4], cpu>
%y = loops.nest (add from 0.0) : !tensor.of<f32[4], cpu> {
  %key = loops.read %keys[0]
  loops.update 0[%key], %f
}
// CHECK: a coordinate may use only loop variables and results of loops.bound

// -----

%keys = host.alloc : !tensor.of<i64[4], cpu>
%offsets, %order = loops.group raise %keys : !tensor.of<i64[3], cpu>, !tensor.of<i64[5], cpu>
// CHECK: a group sorts one row of keys

// -----

%keys = host.alloc : !tensor.of<i64[4], cpu>
%offsets, %order = loops.group given %keys : !tensor.of<i64[3], cpu>, !tensor.of<i64[4], cpu>
// CHECK: a group must check its keys
