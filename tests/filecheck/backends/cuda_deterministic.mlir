// RUN: kcompile-opt -p 'schedule-cuda{deterministic=true}' %s | filecheck %s

// A sum of floats sorts its updates by destination, and each element folds its own.
host.func @add(%x: !tensor.of<f32[50], cuda>, %index: !tensor.of<i64[900], cuda>, %w: !tensor.of<f32[900], cuda>) {
  %y = loops.nest (add from %x) : !tensor.of<f32[50], cuda> {
    loops.for %e < 900 {
      %0 = loops.read %index[%e]
      %1 = loops.bound raise %0 < 50
      %2 = loops.read %w[%e]
      loops.update 0[%1], %2
    }
  }
  host.return %y
}
// CHECK-LABEL: @add
// CHECK:       loops.bound raise
// CHECK:       loops.group {{.*}}<sort = library>
// CHECK:       loops.nest (add from %x) {{.*}} results = [<>]
// CHECK:         loops.fold (add) %{{.*}} < 900 from

// An overwriting scatter first finds the last iteration that reaches each element.
host.func @set(%x: !tensor.of<f32[50], cuda>, %index: !tensor.of<i64[900], cuda>, %w: !tensor.of<f32[900], cuda>) {
  %y = loops.nest (set from %x) : !tensor.of<f32[50], cuda> {
    loops.for %e < 900 {
      %0 = loops.read %index[%e]
      %1 = loops.bound raise %0 < 50
      %2 = loops.read %w[%e]
      loops.update 0[%1], %2
    }
  }
  host.return %y
}
// CHECK-LABEL: @set
// CHECK:       [[LAST:%.*]] = loops.nest (max from {{.*}} results = [<store = atomic
// CHECK:       loops.nest (set from %x) {{.*}} results = [<store = elected>]
// CHECK:         loops.read [[LAST]]
// CHECK:         loops.update {{.*}} if
