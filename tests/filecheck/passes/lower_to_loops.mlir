// RUN: kcompile-opt %s -p lower-to-loops | filecheck %s

// A reduction is a map whose element is a fold. Halves accumulate in f32.
// CHECK-LABEL: @reduce
// CHECK: loops.nest (set)
// CHECK: loops.for %[[I:.*]] < N
// CHECK: loops.fold (add) %[[J:.*]] < 8 : f32
// CHECK: loops.read %x[%[[I]], %[[J]]]
host.func @reduce(%x: !tensor.of<f16[N, 8], cpu>) {
  %y = tensor.reduce add %x over [1] : !tensor.of<f16[N], cpu>
  host.return %y
}

// A scatter starts from its base and loops over its index, whatever the sizes of the source.
// CHECK-LABEL: @scatter
// CHECK: loops.nest (add from %base)
// CHECK: loops.for %{{.*}} < 3
// CHECK: %[[K:.*]] = loops.bound raise %{{.*}} < N
// CHECK: loops.update 0[%[[K]]]
host.func @scatter(%base: !tensor.of<f32[N], cpu>, %ids: !tensor.of<i64[3], cpu>, %source: !tensor.of<f32[9], cpu>) {
  %y = scatter.update add (i < 3) %base[k] from %source[i] with k = raise %ids[i] < N : !tensor.of<f32[N], cpu>
  host.return %y
}

// Dimensions that a reshape leaves alone are not divided.
// CHECK-LABEL: @reshape
// CHECK: loops.for %[[I:.*]] < N
// CHECK: loops.for %[[J:.*]] < 6
// CHECK: loops.read %x[%[[I]], div(%[[J]], 3), mod(%[[J]], 3)]
host.func @reshape(%x: !tensor.of<f32[N, 2, 3], cpu>) {
  %y = tensor.reshape %x : !tensor.of<f32[N, 6], cpu>
  host.return %y
}

// A small piece is written over its base. A large one is chosen element by element.
// CHECK-LABEL: @insert
// CHECK: loops.nest (set from %x)
// CHECK: loops.nest (set)
// CHECK: loops.apply select
host.func @insert(%x: !tensor.of<f32[100], cpu>, %small: !tensor.of<f32[2], cpu>, %large: !tensor.of<f32[98], cpu>) {
  %y = tensor.insert %small into %x[7] : !tensor.of<f32[100], cpu>
  %z = tensor.insert %large into %x[1] : !tensor.of<f32[100], cpu>
  host.return %y, %z
}

// A long scan has three steps: the totals of its chunks, their scan, and each chunk's own.
// CHECK-LABEL: @long_scan
// CHECK: loops.fold (add) %{{.*}} < 1024
// CHECK: loops.scan add
// CHECK: loops.scan add
host.func @long_scan(%x: !tensor.of<i64[100000], cpu>) {
  %y = tensor.scan add %x along 0 : !tensor.of<i64[100000], cpu>
  host.return %y
}

// A CSR row is a fold between two checked pointers.
// CHECK-LABEL: @csr
// CHECK-NOT: scatter.sparse
// CHECK: %[[START:.*]] = loops.bound raise %{{.*}} < E + 1
// CHECK: %[[STOP:.*]] = loops.bound raise %{{.*}} < E + 1
// CHECK: loops.fold (add) %{{.*}} < E from %[[START]] to %[[STOP]]
host.func @csr(%values: !tensor.of<f32[E], cpu>, %rows: !tensor.of<i64[6], cpu>, %columns: !tensor.of<i64[E], cpu>, %x: !tensor.of<f32[N, 1], cpu>) {
  %a = scatter.sparse %values, %rows, %columns : !tensor.of<f32[5, N], cpu, sparse_csr>
  %y = scatter.spmm add %a, %x : !tensor.of<f32[5, 1], cpu>
  host.return %y
}

// CHECK-LABEL: @in_a_branch
// CHECK: host.if
// CHECK-NEXT: loops.nest
host.func @in_a_branch(%flag: i1, %x: !tensor.of<i64[4], cpu>) {
  %y = host.if %flag : !tensor.of<i64[4], cpu> {
    %at = tensor.iota along 0 : !tensor.of<i64[4], cpu>
    host.yield %at
  } else {
    host.yield %x
  }
  host.return %y
}
