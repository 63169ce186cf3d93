// RUN: kcompile-opt %s -p fuse | filecheck %s

host.func @a_gather_joins_its_scatter(%x: !tensor.of<f32[N], cpu>, %src: !tensor.of<i64[E], cpu>,
                                      %dst: !tensor.of<i64[E], cpu>) {
  %messages = loops.nest (set) : !tensor.of<f32[E], cpu> {
    loops.for %e < E {
      %key = loops.read %src[%e]
      %row = loops.bound wrap %key < N
      %element = loops.read %x[%row]
      loops.update 0[%e], %element
    }
  }
  %sums = loops.nest (add from 0.0) : !tensor.of<f32[N], cpu> {
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < N
      %message = loops.read %messages[%e]
      loops.update 0[%row], %message
    }
  }
  %roots = loops.nest (set) : !tensor.of<f32[N], cpu> {
    loops.for %i < N {
      %sum = loops.read %sums[%i]
      %root = loops.apply sqrt(%sum) : f32
      loops.update 0[%i], %root
    }
  }
  host.return %roots
}
// CHECK-LABEL: @a_gather_joins_its_scatter
// CHECK-NEXT: loops.nest (add from 0.0) {{.*}}reason = "a scatter is complete only when its whole loop has run"
// CHECK-NOT:  loops.nest
// CHECK:        loops.read %x[
// CHECK:      loops.nest (set)
// CHECK:        loops.apply sqrt

host.func @a_row_reduction_runs_once_a_row(%x: !tensor.of<f32[100, 64], cpu>) {
  %sums = loops.nest (set) : !tensor.of<f32[100], cpu> {
    loops.for %i < 100 {
      %sum = loops.fold (add) %j < 64 : f32 {
        %element = loops.read %x[%i, %j]
        loops.yield %element
      }
      loops.update 0[%i], %sum
    }
  }
  %shares = loops.nest (set) : !tensor.of<f32[100, 64], cpu> {
    loops.for %i < 100 {
      loops.for %j < 64 {
        %element = loops.read %x[%i, %j]
        %sum = loops.read %sums[%i]
        %share = loops.apply div(%element, %sum) : f32
        loops.update 0[%i, %j], %share
      }
    }
  }
  host.return %shares
}
// CHECK-LABEL: @a_row_reduction_runs_once_a_row
// CHECK-NEXT: loops.nest (set) : !tensor.of<f32[100, 64], cpu>
// CHECK-NEXT:   loops.for %{{.*}} < 100
// CHECK-NEXT:     %[[SUM:.*]] = loops.fold (add)
// CHECK:          loops.for %{{.*}} < 64
// CHECK:            loops.apply div(%{{.*}}, %[[SUM]])

host.func @a_narrowed_gather_checks_every_index(%x: !tensor.of<f32[10], cpu>, %index: !tensor.of<i64[70], cpu>) {
  %all = loops.nest (set) : !tensor.of<f32[70], cpu> {
    loops.for %i < 70 {
      %key = loops.read %index[%i]
      %row = loops.bound raise %key < 10
      %element = loops.read %x[%row]
      loops.update 0[%i], %element
    }
  }
  %first = loops.nest (set) : !tensor.of<f32[], cpu> {
    %element = loops.read %all[0]
    loops.update 0[], %element
  }
  host.return %first
}
// CHECK-LABEL: @a_narrowed_gather_checks_every_index
// CHECK-NOT:  !tensor.of<f32[70], cpu>
// CHECK:      loops.for %[[I:.*]] < 70
// CHECK-NEXT:   %[[KEY:.*]] = loops.read %index[%[[I]]]
// CHECK-NEXT:   loops.bound raise %[[KEY]] < 10
// CHECK-NEXT: }
