// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// Two threads that add to one matrix.
host.func @f(%x: !tensor.of<f32[E, 8], cpu>) {
  %y = loops.tiles (add from 0.0) : !tensor.of<f32[8, 8], cpu> over [start, rows, E] attributes {schedule = #schedule.kernel<threads = 2>} {
    %right = host.view %x from 8 * start : !tensor.of<f32[rows, 8], cpu>
    %left = host.view %right from 0 : !tensor.of<f32[8, rows], cpu, strides [1, 8]>
    %part = loops.product %left, %right : !tensor.of<f32[8, 8], cpu>
    loops.yield %part
  }
  host.return %y
}
// CHECK: {{^}}a race: threads that share tiles need a private result 0

// -----

// Panels that leave columns out.
host.func @f(%x: !tensor.of<f32[E, 8], cpu>) {
  %y = loops.tiles (add from 0.0) : !tensor.of<f32[8, 8], cpu> over [start, rows, E] {
    %right = host.view %x from 8 * start : !tensor.of<f32[rows, 8], cpu>
    %left = host.view %right from 0 : !tensor.of<f32[8, rows], cpu, strides [1, 8]>
    %part = loops.product %left, %right {schedule = #schedule.product<lanes = 4, panels = [<columns = 4>]>} : !tensor.of<f32[8, 8], cpu>
    loops.yield %part
  }
  host.return %y
}
// CHECK: {{^}}panels must cover the columns

// -----

// A sum over the rows that each tile would overwrite.
host.func @f(%x: !tensor.of<f32[E, 8], cpu>) {
  %y = loops.tiles (set) : !tensor.of<f32[8, 8], cpu> over [start, rows, E] {
    %right = host.view %x from 8 * start : !tensor.of<f32[rows, 8], cpu>
    %left = host.view %right from 0 : !tensor.of<f32[8, rows], cpu, strides [1, 8]>
    %part = loops.product %left, %right : !tensor.of<f32[8, 8], cpu>
    loops.yield %part
  }
  host.return %y
}
// CHECK: {{^}}a result that is set takes a tile's rows

// -----

// A stage that reads a sum before the last tile has added to it.
host.func @f(%x: !tensor.of<f32[E, 8], cpu>) {
  %y = loops.tiles (add from 0.0) : !tensor.of<f32[8, 8], cpu> over [start, rows, E] {
    %right = host.view %x from 8 * start : !tensor.of<f32[rows, 8], cpu>
    %left = host.view %right from 0 : !tensor.of<f32[8, rows], cpu, strides [1, 8]>
    %part = loops.product %left, %right : !tensor.of<f32[8, 8], cpu>
    %early = loops.product %right, %part : !tensor.of<f32[rows, 8], cpu>
    loops.yield %part
  }
  host.return %y
}
// CHECK: {{^}}a part starts from nothing, combines as its result does, and is read by no stage
