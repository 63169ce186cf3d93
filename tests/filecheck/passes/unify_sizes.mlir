// RUN: kcompile-opt %s -p unify-sizes | filecheck %s

host.func @bound_twice(%count: !tensor.of<i64[], cpu>) {
  %first = host.item %count : i64
  host.bind u0 = %first
  %second = host.item %count : i64
  host.bind u1 = %second
  %zeros = loops.nest (add from 0.0) : !tensor.of<f32[u1], cpu> {
  }
  host.return %zeros
}
// CHECK-LABEL: @bound_twice
// CHECK-NEXT: host.item
// CHECK-NEXT: host.bind u0
// CHECK-NEXT: loops.nest (add from 0.0) : !tensor.of<f32[u0], cpu>

host.func @required_to_be_constant(%count: !tensor.of<i64[], cpu>) {
  %size = host.item %count : i64
  host.bind u0 = %size
  %zeros = loops.nest (add from 0.0) : !tensor.of<f32[u0], cpu> {
  }
  %fits = host.number "operator.eq"(size(u0), 9) : i1
  host.require %fits else value "it does not fit"()
  host.return %zeros
}
// CHECK-LABEL: @required_to_be_constant
// CHECK-NEXT: loops.nest (add from 0.0) : !tensor.of<f32[9], cpu>
// CHECK: host.bind u0
// CHECK-NEXT: host.number "operator.eq"(size(u0), 9)
// CHECK-NEXT: host.require

host.func @not_where_an_index_is_trusted(%count: !tensor.of<i64[], cpu>, %mask: !tensor.of<bool[], cpu>) {
  %size = host.item %count : i64
  host.bind u0 = %size
  %marked = loops.nest (set from 0) : !tensor.of<i64[u0], cpu> {
    %flag = loops.read %mask[]
    %place = loops.apply cast(%flag) : i64
    %at = loops.bound given %place < u0
    loops.update 0[%at], %place
  }
  %fits = host.number "operator.eq"(size(u0), 9) : i1
  host.require %fits else value "it does not fit"()
  host.return %marked
}
// CHECK-LABEL: @not_where_an_index_is_trusted
// CHECK: host.bind u0
// CHECK-NEXT: loops.nest (set from 0) : !tensor.of<i64[u0], cpu>
