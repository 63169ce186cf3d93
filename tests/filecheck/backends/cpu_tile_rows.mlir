// RUN: kcompile-opt %s -p cpu-group-scatters,cpu-tile-rows | kcompile-opt | filecheck %s

host.func @gather_product_scatter(
    %x: !tensor.of<f32[9000, 40], cpu>, %index: !tensor.of<i64[E], cpu>, %w: !tensor.of<f32[40, 40], cpu>) hints(E = 50000) {
  %gathered = loops.nest (set) : !tensor.of<f32[E, 40], cpu> {
    loops.for %e < E {
      %key = loops.read %index[%e]
      %row = loops.bound raise %key < 9000
      loops.for %f < 40 {
        %element = loops.read %x[%row, %f]
        loops.update 0[%e, %f], %element
      }
    }
  }
  %messages = host.call "aten.mm.default"(%gathered, %w) : !tensor.of<f32[E, 40], cpu>
  %sums = loops.nest (add from %x) : !tensor.of<f32[9000, 40], cpu> {
    loops.for %e < E {
      %key = loops.read %index[%e]
      %row = loops.bound raise %key < 9000
      loops.for %f < 40 {
        %element = loops.read %messages[%e, %f]
        loops.update 0[%row, %f], %element
      }
    }
  }
  host.return %sums
}
// The scatter is not sorted, and only its sums leave the tiles.
// CHECK-LABEL: @gather_product_scatter
// CHECK-NEXT: loops.tiles (add from %x) : !tensor.of<f32[9000, 40], cpu> over [start, rows, E]
// CHECK-NEXT:   %[[GATHERED:.*]] = loops.nest (set) : !tensor.of<f32[rows, 40], cpu>
// CHECK-NEXT:     loops.for %[[T:.*]] < rows
// CHECK-NEXT:       loops.read %index[start + %[[T]]]
// CHECK:        %[[MESSAGES:.*]] = loops.product %[[GATHERED]], %w : !tensor.of<f32[rows, 40], cpu>
// CHECK-NEXT:   %[[PART:.*]] = loops.nest (add from 0.0)
// CHECK:            loops.read %[[MESSAGES]]
// CHECK:        loops.yield %[[PART]]

host.func @both_gradients(
    %g: !tensor.of<f64[E, 24], cpu>, %w: !tensor.of<f64[24, 8], cpu>, %x: !tensor.of<f64[E, 16], cpu>) {
  %dh = host.call "aten.mm.default"(%g, %w) : !tensor.of<f64[E, 8], cpu>
  %turned = host.view %dh from 0 : !tensor.of<f64[8, E], cpu, strides [1, 8]>
  %dw = host.call "aten.mm.default"(%turned, %x) : !tensor.of<f64[8, 16], cpu>
  host.return %dh, %dw
}
// CHECK-LABEL: @both_gradients
// CHECK-NEXT: loops.tiles (set, add from 0.0) : !tensor.of<f64[E, 8], cpu>, !tensor.of<f64[8, 16], cpu>
// CHECK-NEXT:   host.view %g from start * 24 : !tensor.of<f64[rows, 24], cpu>
// CHECK-NEXT:   %[[DH:.*]] = loops.product
// CHECK-NEXT:   host.view %[[DH]] from 0 : !tensor.of<f64[8, rows], cpu, strides [1, 8]>
// CHECK-NEXT:   host.view %x from start * 16
// CHECK-NEXT:   loops.product {{.*}} : !tensor.of<f64[8, 16], cpu>

host.func @a_reader_of_other_rows(%x: !tensor.of<f32[E, 24], cpu>, %w: !tensor.of<f32[24, 24], cpu>) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 24], cpu>
  %flipped = loops.nest (set) : !tensor.of<f32[E, 24], cpu> {
    loops.for %e < E {
      loops.for %f < 24 {
        %element = loops.read %y[E - 1 - %e, %f]
        loops.update 0[%e, %f], %element
      }
    }
  }
  host.return %flipped
}
// The product's tiles end before its reader.
// CHECK-LABEL: @a_reader_of_other_rows
// CHECK:      loops.tiles
// CHECK-NOT:    loops.nest
// CHECK:        loops.yield
// CHECK-NEXT: }
// CHECK-NEXT: %flipped = loops.nest

host.func @a_weight_that_needs_all_rows(%x: !tensor.of<f32[E, 24], cpu>, %w: !tensor.of<f32[24, 24], cpu>) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 24], cpu>
  %turned = host.view %y from 0 : !tensor.of<f32[24, E], cpu, strides [1, 24]>
  %gram = host.call "aten.mm.default"(%turned, %y) : !tensor.of<f32[24, 24], cpu>
  %z = host.call "aten.mm.default"(%y, %gram) : !tensor.of<f32[E, 24], cpu>
  host.return %z
}
// CHECK-LABEL: @a_weight_that_needs_all_rows
// CHECK-NEXT: %[[Y:.*]], %[[GRAM:.*]] = loops.tiles (set, add from 0.0)
// CHECK:      loops.tiles (set)
// CHECK-NEXT:   host.view %[[Y]] from start * 24
// CHECK-NEXT:   loops.product %{{.*}}, %[[GRAM]]

host.func @large_weights(%x: !tensor.of<f32[E, 2048], cpu>, %w: !tensor.of<f32[2048, 2048], cpu>) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 2048], cpu>
  %z = host.call "aten.mm.default"(%y, %w) : !tensor.of<f32[E, 2048], cpu>
  host.return %z
}
// CHECK-LABEL: @large_weights
// CHECK-NOT: loops.tiles

host.func @few_rows(%x: !tensor.of<f32[E, 64], cpu>, %w: !tensor.of<f32[64, 64], cpu>) hints(E = 20) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 64], cpu>
  %z = host.call "aten.mm.default"(%y, %w) : !tensor.of<f32[E, 64], cpu>
  host.return %z
}
// CHECK-LABEL: @few_rows
// CHECK-NOT: loops.tiles

host.func @on_a_gpu(%x: !tensor.of<f32[E, 64], "cuda:0">, %w: !tensor.of<f32[64, 64], "cuda:0">) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 64], "cuda:0">
  %z = host.call "aten.mm.default"(%y, %w) : !tensor.of<f32[E, 64], "cuda:0">
  host.return %z
}
// CHECK-LABEL: @on_a_gpu
// CHECK-NOT: loops.tiles
