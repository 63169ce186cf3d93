// RUN: kcompile-opt -p 'cuda-tile-rows,schedule-cuda{arch="sm_90"}' %s | kcompile-opt | filecheck %s

// The product's rows stay in shared memory. The scatter's start is filled before, and all blocks add to it.
host.func @messages(%x: !tensor.of<f32[100000, 32], cuda>, %w: !tensor.of<f32[32, 64], cuda>, %dst: !tensor.of<i64[100000], cuda>) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[100000, 64], cuda>
  %out = loops.nest (add from 0.0) : !tensor.of<f32[5000, 64], cuda> {
    loops.for %e < 100000 {
      %0 = loops.read %dst[%e]
      %1 = loops.bound raise %0 < 5000
      loops.for %f < 64 {
        %2 = loops.read %y[%e, %f]
        loops.update 0[%1, %f], %2
      }
    }
  }
  host.return %out
}
// CHECK-LABEL: @messages
// CHECK:       [[ZEROS:%.*]] = loops.nest (set)
// CHECK:       loops.tiles (add from [[ZEROS]]) {{.*}}tile = 64, places = [0]>
// CHECK:         loops.product {{.*}}panels = [<rows = 64, columns = 64>], depth = 16, tensor_cores>
// CHECK-NEXT:    loops.nest (add from 0.0) {{.*}}<store = atomic, vectors>
