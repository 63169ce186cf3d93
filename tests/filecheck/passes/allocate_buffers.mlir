// RUN: kcompile-opt %s -p allocate-buffers | filecheck %s

host.func @in_place(%x: !tensor.of<f32[N], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N], cpu> {
    loops.for %i < N {
      %element = loops.read %x[%i]
      %negated = loops.apply neg(%element) : f32
      loops.update 0[%i], %negated
    }
  }
  host.write %x, %y
  host.return
}
// CHECK-LABEL: @in_place
// CHECK-NEXT: host.launch @in_place_map_0 into (%x)
// CHECK-NOT:  host.launch

host.func @read_elsewhere(%x: !tensor.of<f32[N], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N], cpu> {
    loops.for %i < N {
      %element = loops.read %x[N - 1 - %i]
      loops.update 0[%i], %element
    }
  }
  host.write %x, %y
  host.return
}
// CHECK-LABEL: @read_elsewhere
// CHECK-NEXT: %[[TEMPORARY:.*]] = host.alloc
// CHECK-NEXT: host.launch @{{.*}} into (%[[TEMPORARY]])
// CHECK:      host.launch @{{.*}} into (%x)
// CHECK:        loops.read %[[TEMPORARY]][

// An argument is copied before it is accumulated into. A dead result of a library is not.
host.func @starts(%x: !tensor.of<f32[4], cpu>) {
  %sorted = host.call "aten.msort.default"(%x) : !tensor.of<f32[4], cpu>
  %a, %b = loops.nest (add from %x, add from %sorted) : !tensor.of<f32[4], cpu>, !tensor.of<f32[4], cpu> {
    %one = loops.constant 1.0 : f32
    loops.update 0[2], %one
    loops.update 1[2], %one
  }
  host.return %a, %b
}
// CHECK-LABEL: @starts
// CHECK:      %[[COPY:.*]] = host.alloc
// CHECK-NEXT: host.launch @{{.*}} into (%[[COPY]])
// CHECK:        loops.read %x[
// CHECK:      host.launch @{{.*}} into (%[[COPY]], %sorted)
// CHECK-NEXT:   loops.nest (add from %[[COPY]], add from %sorted)
// CHECK:      host.return %[[COPY]], %sorted

host.func @results_share_nothing(%x: !tensor.of<f32[4], cpu>) {
  %once = host.call "aten.msort.default"(%x) : !tensor.of<f32[4], cpu>
  %twice = host.call "aten.msort.default"(%once) : !tensor.of<f32[4], cpu>
  host.return %twice, %twice, %x
}
// CHECK-LABEL: @results_share_nothing
// CHECK:      %twice = host.call
// CHECK-NEXT: host.free %once
// CHECK:      %[[SECOND:.*]] = host.alloc
// CHECK:      %[[THIRD:.*]] = host.alloc
// CHECK:      host.return %twice, %[[SECOND]], %[[THIRD]]
