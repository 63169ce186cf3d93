// RUN: kcompile-opt %s | kcompile-opt | filecheck %s

host.func @every_op(%x: !tensor.of<f32[N, 4], cpu>, %scale: f64) {
  %t = tensor.view (i, j) %x[j, i] : !tensor.of<f32[4, N], cpu>
  %padded = tensor.view (i, j) %x[i - 1, j] else -inf : !tensor.of<f32[N + 2, 4], cpu>
  %flat = tensor.reshape %t : !tensor.of<f32[N * 4], cpu>
  %at = tensor.iota along 0 : !tensor.of<i64[N, 1], cpu>
  %scaled = tensor.map (%a = %x) : !tensor.of<f32[N, 4], cpu> {
    %s = loops.apply cast(%scale) : f32
    %p = loops.apply mul(%a, %s) : f32
    tensor.yield %p
  }
  %both = tensor.concat %x, %scaled along 0 : !tensor.of<f32[N * 2, 4], cpu>
  %woven = tensor.insert %x into %both[1, 0] steps [2, 1] : !tensor.of<f32[N * 2, 4], cpu>
  %peak = tensor.reduce max %woven over [1] : !tensor.of<f32[N * 2, 1], cpu>
  %running = tensor.scan add %flat along 0 : !tensor.of<f64[N * 4], cpu>
  host.return %padded, %at, %peak, %running
}
// CHECK:      host.func @every_op(%x: !tensor.of<f32[N, 4], cpu>, %scale: f64) {
// CHECK-NEXT:   %t = tensor.view (i, j) %x[j, i] : !tensor.of<f32[4, N], cpu>
// CHECK-NEXT:   %padded = tensor.view (i, j) %x[i - 1, j] else -inf : !tensor.of<f32[N + 2, 4], cpu>
// CHECK-NEXT:   %flat = tensor.reshape %t : !tensor.of<f32[N * 4], cpu>
// CHECK-NEXT:   %at = tensor.iota along 0 : !tensor.of<i64[N, 1], cpu>
// CHECK-NEXT:   %scaled = tensor.map (%a = %x) : !tensor.of<f32[N, 4], cpu> {
// CHECK-NEXT:     %s = loops.apply cast(%scale) : f32
// CHECK-NEXT:     %p = loops.apply mul(%a, %s) : f32
// CHECK-NEXT:     tensor.yield %p
// CHECK-NEXT:   }
// CHECK-NEXT:   %both = tensor.concat %x, %scaled along 0 : !tensor.of<f32[N * 2, 4], cpu>
// CHECK-NEXT:   %woven = tensor.insert %x into %both[1, 0] steps [2, 1] : !tensor.of<f32[N * 2, 4], cpu>
// CHECK-NEXT:   %peak = tensor.reduce max %woven over [1] : !tensor.of<f32[N * 2, 1], cpu>
// CHECK-NEXT:   %running = tensor.scan add %flat along 0 : !tensor.of<f64[N * 4], cpu>
// CHECK-NEXT:   host.return %padded, %at, %peak, %running
// CHECK-NEXT: }
