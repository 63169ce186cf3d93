// RUN: kcompile-opt %s --print-op-generic | kcompile-opt | filecheck %s

host.func @numbers(%x "self.x[0]": !tensor.of<i64[1], cpu>, %y: !tensor.of<f32[N], cpu>, %scale: f64) hints(N = 7) {
  %count = host.item %x : i64
  host.bind U = %count
  %fits = host.number "operator.le"(%count, size(N * 2)) : i1
  host.require %fits else bounds "{0} is too many"(%count)
  %noise = host.call effect "aten.randn.default"([size(U), 2], set dtype = torch(float32), set device = device("cpu"))
      : !tensor.of<f32[U, 2], cpu>
  %odd = host.call "my.op.default"([%y, none], "a\"b", true, -inf, complex[1.0, -2.0], %scale) : !tensor.of<f32[N], cpu>
  host.write %y, %odd
  host.return %noise, %count
}
// CHECK:      host.func @numbers(%x "self.x[0]": !tensor.of<i64[1], cpu>, %y: {{.*}}, %scale: f64) hints(N = 7) {
// CHECK-NEXT:   %count = host.item %x : i64
// CHECK-NEXT:   host.bind U = %count
// CHECK-NEXT:   %fits = host.number "operator.le"(%count, size(N * 2)) : i1
// CHECK-NEXT:   host.require %fits else bounds "{0} is too many"(%count)
// CHECK-NEXT:   host.call effect "aten.randn.default"([size(U), 2], set dtype = torch(float32), set device = device("cpu"))
// CHECK-NEXT:   host.call "my.op.default"([%y, none], "a\22b", true, -inf, complex[1.0, -2.0], %scale)
// CHECK-NEXT:   host.write %y, %odd
// CHECK-NEXT:   host.return %noise, %count

host.func @regions(%flag: i1, %x: !tensor.of<f32[N], cpu>, %y: !tensor.of<f32[M], cpu>) {
  %either = host.if %flag : !tensor.of<f32[U], cpu> {
    host.yield %x
  } else {
    host.yield %y
  }
  %last = host.while %flag (%state = %x) : !tensor.of<f32[N], cpu> {
    host.yield %flag, %state
  }
  host.return %either, %last
}
// CHECK-LABEL: @regions
// CHECK-NEXT: %either = host.if %flag : !tensor.of<f32[U], cpu> {
// CHECK-NEXT:   host.yield %x
// CHECK-NEXT: } else {
// CHECK-NEXT:   host.yield %y
// CHECK-NEXT: }
// CHECK-NEXT: %last = host.while %flag (%state = %x) : !tensor.of<f32[N], cpu> {
// CHECK-NEXT:   host.yield %flag, %state

host.func @memory(%x: !tensor.of<f32[N], cpu>) {
  %tail = host.view %x from N - 4 : !tensor.of<f32[2], cpu, strides [2]>
  %out = host.alloc : !tensor.of<f32[N], cpu>
  host.launch @fill into (%out) attributes {reason = "it is a result"} {
    %zeros = loops.nest (set from 0.0) : !tensor.of<f32[N], cpu> {}
  }
  host.check
  host.free %tail
  host.wait
  host.return %out
}
// CHECK-LABEL: @memory
// CHECK-NEXT: %tail = host.view %x from N - 4 : !tensor.of<f32[2], cpu, strides [2]>
// CHECK-NEXT: %out = host.alloc : !tensor.of<f32[N], cpu>
// CHECK-NEXT: host.launch @fill into (%out) attributes {reason = "it is a result"} {
// CHECK-NEXT:   %zeros = loops.nest (set from 0.0) : !tensor.of<f32[N], cpu> {
// CHECK:      host.check
// CHECK-NEXT: host.free %tail
// CHECK-NEXT: host.wait
