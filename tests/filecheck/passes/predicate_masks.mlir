// RUN: kcompile-opt %s -p predicate-masks | filecheck %s

// CHECK-LABEL: @reduced
// CHECK-NOT: scatter.nonzero
// CHECK: scatter.gather (i < N) %x[j] with j = given %{{.*}}[i] < N if %m[i]
// CHECK: loops.constant 1 : i64
// CHECK: tensor.reduce mul
host.func @reduced(%x: !tensor.of<i64[N], cpu>, %m: !tensor.of<bool[N], cpu>, %count: i64) {
  host.bind U = %count
  %at = scatter.nonzero %m : !tensor.of<i64[U], cpu>
  %v = scatter.gather (i < U) %x[k] with k = given %at[i] < N : !tensor.of<i64[U], cpu>
  %y = tensor.reduce mul %v over [0] : !tensor.of<i64[], cpu>
  host.return %y
}

// CHECK-LABEL: @scattered
// CHECK-NOT: scatter.nonzero
// CHECK: scatter.update add (i < N) {{.*}} if %m[i]
host.func @scattered(%x: !tensor.of<i64[N], cpu>, %m: !tensor.of<bool[N], cpu>, %count: i64) {
  host.bind U = %count
  %at = scatter.nonzero %m : !tensor.of<i64[U], cpu>
  %v = scatter.gather (i < U) %x[k] with k = given %at[i] < N : !tensor.of<i64[U], cpu>
  %y = scatter.update add (i < U) %x[k] from %v[i] with k = raise %v[i] < N : !tensor.of<i64[N], cpu>
  host.return %y
}

// Here a row depends on its place among the selected ones, so they must be packed.
// CHECK-LABEL: @reversed
// CHECK: scatter.nonzero
// CHECK: scatter.update set (i < U)
host.func @reversed(%x: !tensor.of<i64[N], cpu>, %m: !tensor.of<bool[N], cpu>, %count: i64) {
  host.bind U = %count
  %at = scatter.nonzero %m : !tensor.of<i64[U], cpu>
  %v = scatter.gather (i < U) %x[k] with k = given %at[i] < N : !tensor.of<i64[U], cpu>
  %y = scatter.update set (i < U) %x[k] from %v[U - 1 - i] with k = given %at[i] < N : !tensor.of<i64[N], cpu>
  host.return %y
}
