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
// CHECK:     loops.for %{{.*}} < N * 3 attributes {schedule = #schedule.loop<threads = static, lanes = {{[0-9]+}}>}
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
// CHECK: loops.nest (add from 0) {{.*}}results = [<store = private>]
// CHECK:   loops.for {{.*}}threads = static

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
// CHECK-NOT: threads = {{static|dynamic}}
// CHECK:     host.return

host.func @threads_own_the_rows_of_a_large_table(%table: !tensor.of<f32[2000000, 64], cpu>,
                                                 %keys: !tensor.of<i64[40000], cpu>) {
  %updated = loops.nest (add from %table) : !tensor.of<f32[2000000, 64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < 40000 {
      %key = loops.read %keys[%e]
      %row = loops.bound raise %key < 2000000
      loops.for %f < 64 {
        loops.update 0[%row, %f], %one
      }
    }
  }
  host.write %table, %updated
  host.return
}
// CHECK-LABEL: @threads_own_the_rows_of_a_large_table
// CHECK: #schedule.loop<threads = owner>
// CHECK: loops.bound raise {{.*}} {schedule = #schedule.op<owner>}
// CHECK: schedule.prefetch_result 0[

host.func @a_group_is_a_counting_sort(%keys: !tensor.of<i64[1000000], cpu>) {
  %offsets, %order = loops.group raise %keys : !tensor.of<i32[1001], cpu>, !tensor.of<i32[1000000], cpu>
  host.return %offsets, %order
}
// CHECK-LABEL: @a_group_is_a_counting_sort
// CHECK: #schedule.kernel<threads = 122, sort = counting>
