// RUN: kcompile-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// An attribute that no emitter would read.
host.func @f0(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {threads = "banana"} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}'threads = "banana"' is no schedule

// -----

// A way of sharing that does not exist.
host.func @f1(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = banana>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: expected one of none, static, dynamic, owner, grid, team

// -----

// A field that does not exist.
host.func @f2(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<fibres = 2>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: expected one of threads, team, lanes

// -----

// A threaded scatter without private copies.
host.func @f3(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> attributes {schedule = #schedule.kernel<threads = 8>} {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = static>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: two threads may update one element of result 0, whose store is plain

// -----

// The same on a GPU, without atomics.
host.func @f4(%dst: !tensor.of<i64[E], cuda>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cuda> attributes {schedule = #schedule.kernel<block = 256>} {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = grid>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: two threads may update one element of result 0, whose store is plain

// -----

// Only some digits of the variable are in the coordinate.
host.func @f5(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = static>} {
      loops.update 0[mod(%e, 64)], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: two threads may update one element of result 0, whose store is plain

// -----

// Neighbouring iterations overlap.
host.func @f6(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < 63 attributes {schedule = #schedule.loop<threads = static>} {
      loops.update 0[%e], %one
      loops.update 0[%e + 1], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: two threads may update one element of result 0, whose store is plain

// -----

// Copies cannot say which store came last.
host.func @f7(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (set from 0.0) : !tensor.of<f32[64], cpu> attributes {schedule = #schedule.kernel<results = [<store = private>]>} {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = static>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a result that combines by set cannot be private

// -----

// The CPU's emitter would store it plainly.
host.func @f8(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> attributes {schedule = #schedule.kernel<results = [<store = atomic>]>} {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = static>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a CPU has no atomic stores

// -----

// No bound says whose row it is.
host.func @f9(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<threads = owner>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: owners need one bound

// -----

// A scan needs its iterations in order.
host.func @f10(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < 64 attributes {schedule = #schedule.loop<threads = static>} {
      %sum = loops.scan add %one
      loops.update 0[%e], %sum
    }
  }
  host.return %y
}
// CHECK: {{^}}threads share only a loops.for without scans

// -----

// The last store must win.
host.func @f11(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (set from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<strands = 4>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}strands would change the order

// -----

// Each iteration has another element.
host.func @f12(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one {schedule = #schedule.op<held = 1>}
    }
  }
  host.return %y
}
// CHECK: {{^}}an update cannot be held across a loop that moves it

// -----

// The extent is a symbol.
host.func @f13(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E attributes {schedule = #schedule.loop<lanes = 8, tail = step>} {
      %key = loops.read %dst[%e]
      %row = loops.bound raise %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}the tail's length is unknown

// -----

// A given bound on the user's data.
host.func @f14(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %row = loops.bound given %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}nothing proves that this index is in range

// -----

// A copy of the user's data is still the user's.
host.func @f15(%dst: !tensor.of<i64[E], cpu>) {
  %copy = loops.nest (set) : !tensor.of<i64[E], cpu> {
    loops.for %i < E {
      %element = loops.read %dst[%i]
      loops.update 0[%i], %element
    }
  }
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E {
      %key = loops.read %copy[%e]
      %row = loops.bound given %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}nothing proves that this index is in range

// -----

// A sort's positions go up to E, not to 64.
host.func @f16(%dst: !tensor.of<i64[E], cpu>) {
  %offsets, %order = loops.group raise %dst : !tensor.of<i64[11], cpu>, !tensor.of<i64[E], cpu>
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E {
      %key = loops.read %order[%e]
      %row = loops.bound given %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}nothing proves that this index is in range

// -----

// So does the loop's variable.
host.func @f17(%dst: !tensor.of<i64[E], cpu>) {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %e < E {
      %key = loops.index %e
      %row = loops.bound given %key < 64
      loops.update 0[%row], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}nothing proves that this index is in range

// -----

// A given index before it is lowered.
host.func @f18(%x: !tensor.of<f32[N], cpu>, %index: !tensor.of<i64[E], cpu>) {
  %y = scatter.gather (i < E) %x[k] with k = given %index[i] < N : !tensor.of<f32[E], cpu>
  host.return %y
}
// CHECK: {{^}}nothing proves that this index is in range

// -----

// Every thread would make the update that stands outside the shared loop.
host.func @f19() {
  %y = loops.nest (add from 0.0) : !tensor.of<f32[4, 64], cpu> {
    %one = loops.constant 1.0 : f32
    loops.for %i < 4 {
      loops.for %j < 64 attributes {schedule = #schedule.loop<threads = static>} {
        loops.update 0[%i, %j], %one
      }
      loops.update 0[%i, 0], %one
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: only static threads share an inner loop, which must hold every update

// -----

// Nothing spreads the loop over the grid.
host.func @f20() {
  %y = loops.nest (set) : !tensor.of<i64[64], cuda> attributes {schedule = #schedule.kernel<block = 256>} {
    loops.for %i < 64 {
      %0 = loops.index %i
      loops.update 0[%i], %0
    }
  }
  host.return %y
}
// CHECK: {{^}}a race: every block would run a loop without a grid

// -----
// CHECK: a select may skip only ops without effects, which give just one of its choices
host.func @skips_what_another_op_needs(%x: !tensor.of<f32[N], cpu>, %m: !tensor.of<bool[N], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N], cpu> {
    %zero = loops.constant 0.0 : f32
    loops.for %i < N {
      %shown = loops.read %m[%i]
      %element = loops.read %x[%i]
      %chosen = loops.apply select(%shown, %element, %zero) {schedule = #schedule.op<skips = 1>} : f32
      %sum = loops.apply add(%chosen, %element) : f32
      loops.update 0[%i], %sum
    }
  }
  host.return %y
}

// -----
// CHECK: a guarded loop does all that it does under one outer mask
host.func @guarded_without_a_mask(%x: !tensor.of<f32[N], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N], cpu> {
    loops.for %i < N attributes {schedule = #schedule.loop<guarded>} {
      %element = loops.read %x[%i]
      loops.update 0[%i], %element
    }
  }
  host.return %y
}
