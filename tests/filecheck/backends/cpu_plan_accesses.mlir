// RUN: kcompile-opt %s -p 'allocate-buffers,cpu-plan-accesses{vector_bytes=32}' | filecheck %s

host.func @reads(%keys: !tensor.of<i64[99], cpu>, %few: !tensor.of<f32[4], cpu>, %points: !tensor.of<f32[99, 3], cpu>,
                 %many: !tensor.of<f32[99], cpu>) {
  loops.nest () {
    loops.for %e < 99 attributes {schedule = #schedule.loop<lanes = 8>} {
      %key = loops.read %keys[%e]
      %i = loops.bound raise %key < 4
      %0 = loops.read %few[%i]
      %1 = loops.read %many[%i]
      %2 = loops.read %points[%i, 0]
      %3 = loops.read %points[%i, 1]
      schedule.prefetch %many[%e + 64]
      schedule.prefetch %many[%i]
    }
  }
  host.return
}
// CHECK-LABEL: @reads
// CHECK:      loops.read %keys[%e]{{$}}
// CHECK:      %few[%i] {schedule = #schedule.op<way = table>}
// CHECK-NEXT: %many[%i] {schedule = #schedule.op<way = apart>}
// CHECK-NEXT: %points[%i, 0] {schedule = #schedule.op<way = rows>}
// CHECK-NEXT: %points[%i, 1] {schedule = #schedule.op<way = rows>}
// CHECK-NEXT: schedule.prefetch %many[%e + 64]
// CHECK-NOT:  schedule.prefetch

host.func @updates(%keys: !tensor.of<i64[99], cpu>) {
  %sums, %last, %pairs = loops.nest (add from 0, set from 0, set)
      : !tensor.of<i64[9], cpu>, !tensor.of<i64[9], cpu>, !tensor.of<i64[99, 2], cpu> {
    loops.for %e < 99 attributes {schedule = #schedule.loop<lanes = 8>} {
      %key = loops.read %keys[%e]
      %i = loops.bound raise %key < 9
      loops.update 0[%i], %key
      loops.update 1[%i], %key
      loops.update 2[%e, 0], %key
      loops.update 2[%e, 1], %key
    }
  }
  host.return %sums, %last, %pairs
}
// CHECK-LABEL: @updates
// CHECK-NOT:  streamed
// CHECK:      loops.update 0{{.*}}<way = runs>
// CHECK-NEXT: loops.update 1{{.*}}<way = apart>
// CHECK-NEXT: loops.update 2{{.*}}<way = interleaved>
// CHECK-NEXT: loops.update 2{{.*}}<way = interleaved>

host.func @a_large_result_is_streamed(%x: !tensor.of<f32[100000000], cpu>) {
  %y, %first = loops.nest (set, set) : !tensor.of<f32[100000000], cpu>, !tensor.of<f32[], cpu> {
    loops.for %i < 100000000 {
      %0 = loops.read %x[%i]
      loops.update 0[%i], %0
    }
    %1 = loops.read %x[0]
    loops.update 1[], %1
  }
  host.return %y, %first
}
// CHECK-LABEL: @a_large_result_is_streamed
// CHECK: #schedule.kernel<results = [<streamed>, <>], stream_from = {{[0-9]+}}>
