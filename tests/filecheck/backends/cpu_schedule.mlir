// RUN: kcompile-opt %s -p 'allocate-buffers,cpu-schedule{vector_bytes=32}' | filecheck %s

host.func @contiguous_loops_merge(%x: !tensor.of<f32[N, 3], cpu>) hints(N = 1000000) {
  %y = loops.nest (set) : !tensor.of<f32[N, 3], cpu> {
    loops.for %i < N {
      loops.for %j < 3 {
        %element = loops.read %x[%i, %j]
        %root = loops.apply sqrt(%element) : f32
        loops.update 0[%i, %j], %root
      }
    }
  }
  host.return %y
}
// CHECK-LABEL: @contiguous_loops_merge
// CHECK:     loops.for %{{.*}} < N * 3 attributes {lanes = {{.*}}, threads = "static"}
// CHECK-NOT: loops.for

host.func @a_border_gets_its_own_loop(%x: !tensor.of<f32[1000], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[1100], cpu> {
    %zero = loops.constant 0.0 : f32
    loops.for %i < 1100 {
      %inside = loops.non_negative %i - 100
      %element = loops.read %x[%i - 100] if %inside
      %padded = loops.apply select(%inside, %element, %zero) : f32
      loops.update 0[%i], %padded
    }
  }
  host.return %y
}
// CHECK-LABEL: @a_border_gets_its_own_loop
// CHECK-NOT: threads
// CHECK:     loops.for %{{.*}} < 100
// CHECK:     loops.for %{{.*}} < 1000
// CHECK-NOT: select

host.func @threads_count_in_private(%keys: !tensor.of<i64[1000000], cpu>) {
  %counts = loops.nest (add from 0) : !tensor.of<i64[256], cpu> {
    %one = loops.constant 1 : i64
    loops.for %e < 1000000 {
      %key = loops.read %keys[%e]
      %bin = loops.bound raise %key < 256
      loops.update 0[%bin], %one
    }
  }
  host.return %counts
}
// CHECK-LABEL: @threads_count_in_private
// CHECK: loops.nest (add from 0) {{.*}}private = [
// CHECK:   loops.for {{.*}}threads = "static"

host.func @overwrites_keep_their_order(%keys: !tensor.of<i64[1000000], cpu>) {
  %last = loops.nest (set from 0) : !tensor.of<i64[256], cpu> {
    loops.for %e < 1000000 {
      %key = loops.read %keys[%e]
      %bin = loops.bound raise %key < 256
      %position = loops.index %e
      loops.update 0[%bin], %position
    }
  }
  host.return %last
}
// CHECK-LABEL: @overwrites_keep_their_order
// CHECK-NOT: threads = "{{static|dynamic}}"
// CHECK:     host.return
