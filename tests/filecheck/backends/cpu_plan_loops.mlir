// RUN: kcompile-opt %s -p 'allocate-buffers,cpu-plan-loops{vector_bytes=32}' | filecheck %s --check-prefixes CHECK,AVX2
// RUN: kcompile-opt %s -p 'allocate-buffers,cpu-plan-loops{vector_bytes=64}' | filecheck %s --check-prefixes CHECK,WIDE

host.func @tails(%x: !tensor.of<f32[N], cpu>) {
  loops.nest () {
    loops.for %i < 64 attributes {schedule = #schedule.loop<lanes = 16>} {}
    loops.for %j < 35 attributes {schedule = #schedule.loop<lanes = 16>} {}
    loops.for %k < N attributes {schedule = #schedule.loop<lanes = 16>} {}
  }
  host.return
}
// CHECK-LABEL: @tails
// CHECK: %i < 64 {{.*}}<lanes = 16>
// CHECK: %j < 35 {{.*}}<lanes = 16, tail = step, tail_lanes = 4>
// AVX2:  %k < N {{.*}}<lanes = 16, tail_lanes = 8>
// WIDE:  %k < N {{.*}}<lanes = 16, tail = masked, tail_lanes = 16>

host.func @only_long_sums_are_widened(%x: !tensor.of<f32[1000], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[], cpu> {
    %short = loops.fold (add) %i < 32 : f32 {
      %0 = loops.read %x[%i]
      loops.yield %0
    }
    %long = loops.fold (add) %j < 1000 : f32 {
      %1 = loops.read %x[%j]
      loops.yield %1
    }
    loops.for %k < 1000 {
      %running = loops.scan add %long
      loops.update 0[], %running
    }
  }
  host.return %y
}
// CHECK-LABEL: @only_long_sums_are_widened
// CHECK: %i < 32 : f32 {
// CHECK: %j < 1000 : f32 attributes {schedule = #schedule.loop<wide>}
// CHECK: loops.scan add %long {schedule = #schedule.op<wide>}
// CHECK: loops.update 0[], %running {schedule = #schedule.op<held = 1, wide>}

host.func @an_overwriting_scatter_has_no_strands(%keys: !tensor.of<i64[E], cpu>) {
  %counts, %flags, %copy = loops.nest (add from 0, set from 0, set)
      : !tensor.of<i64[9], cpu>, !tensor.of<i64[9], cpu>, !tensor.of<i64[E], cpu> {
    %one = loops.constant 1 : i64
    loops.for %e < E {
      %0 = loops.read %keys[%e]
      %1 = loops.bound raise %0 < 9
      loops.update 0[%1], %one
      loops.update 2[%e], %0
    }
    loops.for %f < E {
      %2 = loops.read %keys[%f]
      %3 = loops.bound raise %2 < 9
      loops.update 1[%3], %one
    }
  }
  host.return %counts, %flags, %copy
}
// CHECK-LABEL: @an_overwriting_scatter_has_no_strands
// CHECK: %e < E attributes {schedule = #schedule.loop<strands = 4>}
// CHECK: %f < E {
