// RUN: kcompile-opt %s -p 'cpu-tile-rows,allocate-buffers,cpu-plan-tiles{vector_bytes=64}' | filecheck %s

host.func @ragged_panels(%x: !tensor.of<f32[E, 24], cpu>, %w: !tensor.of<f32[24, 100], cpu>) {
  %y = host.call "aten.mm.default"(%x, %w) : !tensor.of<f32[E, 100], cpu>
  %turned = host.view %y from 0 : !tensor.of<f32[100, E], cpu, strides [1, 100]>
  %z = host.call "aten.mm.default"(%turned, %x) : !tensor.of<f32[100, 24], cpu>
  host.return %z
}
// Each thread has its own sum. A hundred columns are seven vectors, of which the last overlaps the sixth.
// CHECK: loops.tiles {{.*}} results = [<store = private>], tile =
// CHECK: #schedule.product<lanes = 16, panels = [<rows = 8, columns = 48>, <rows = 6, columns = 52>], packed>
// CHECK: #schedule.product<lanes = 16, panels = [<rows = 8, columns = 24>]
