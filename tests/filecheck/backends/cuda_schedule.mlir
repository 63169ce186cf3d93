// RUN: kcompile-opt -p schedule-cuda %s | filecheck %s

// The loops of a map become one, and a thread takes 16 bytes of it.
host.func @map(%x: !tensor.of<f32[100, 30], cuda>) {
  %y = loops.nest (set) : !tensor.of<f32[100, 30], cuda> {
    loops.for %i < 100 {
      loops.for %j < 30 {
        %0 = loops.read %x[%i, %j]
        loops.update 0[%i, %j], %0
      }
    }
  }
  host.return %y
}
// CHECK-LABEL: @map
// CHECK:       #schedule.kernel<block = 256, results = [<>]>
// CHECK-NEXT:    loops.for %{{.*}} < 3000 {{.*}}<threads = grid, lanes = 4, records = 4>

// A warp takes a row, and keeps it in registers from the fold to the loop after it.
host.func @rows(%x: !tensor.of<f32[5000, 512], cuda>) {
  %y = loops.nest (set) : !tensor.of<f32[5000, 512], cuda> {
    loops.for %i < 5000 {
      %peak = loops.fold (max) %k < 512 : f32 {
        %0 = loops.read %x[%i, %k]
        loops.yield %0
      }
      loops.for %j < 512 {
        %1 = loops.read %x[%i, %j]
        %2 = loops.apply sub(%1, %peak) : f32
        loops.update 0[%i, %j], %2
      }
    }
  }
  host.return %y
}
// CHECK-LABEL: @rows
// CHECK:       loops.for %{{.*}} < 5000 {{.*}}<threads = grid, team = 32>
// CHECK-NEXT:    loops.fold (max) {{.*}}<threads = team, lanes = 4, unrolled>
// CHECK:           schedule.keep
// CHECK:         loops.for {{.*}}<threads = team, lanes = 4, unrolled>
// CHECK-NEXT:      schedule.recall

// A long reduction leaves partial results for a second kernel, and needs no atomics.
host.func @total(%x: !tensor.of<f32[1048576], cuda>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[], cuda> {
    loops.for %i < 1048576 {
      %0 = loops.read %x[%i]
      loops.update 0[], %0
    }
  }
  host.return %y
}
// CHECK-LABEL: @total
// CHECK:       [[PARTIAL:%.*]] = loops.nest (set) : !tensor.of<f32[256], cuda>
// CHECK:         loops.fold (add) %{{.*}} < 4096
// CHECK:       loops.nest (set) : !tensor.of<f32[], cuda>
// CHECK:         loops.read [[PARTIAL]]

// A start is filled by a kernel of its own. Few bins go through shared memory, many do not.
host.func @scatter(%index: !tensor.of<i64[100000], cuda>) {
  %few, %many = loops.nest (add from 0, add from 0) : !tensor.of<i32[16], cuda>, !tensor.of<i32[50000], cuda> {
    %one = loops.constant 1 : i32
    loops.for %e < 100000 {
      %0 = loops.read %index[%e]
      %1 = loops.bound clamp %0 < 16
      %2 = loops.bound raise %0 < 50000
      loops.update 0[%1], %one
      loops.update 1[%2], %one
    }
  }
  host.return %few, %many
}
// CHECK-LABEL: @scatter
// CHECK:       loops.nest (set, set)
// CHECK:       loops.nest (add from %{{.*}}, add from %{{.*}} results = [<store = shared, runs, capacity = 16, rounds = 4>, <store = atomic, runs>]

// A kernel on another device is left alone.
host.func @elsewhere() {
  %y = loops.nest (set from 1.0) : !tensor.of<f32[8], cpu> {
  }
  host.return %y
}
// CHECK-LABEL: @elsewhere
// CHECK-NOT:   schedule
