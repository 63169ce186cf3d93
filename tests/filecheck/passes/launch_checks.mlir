// RUN: kcompile-opt %s -p insert-launch-checks,verify-launch-checks --split-input-file | filecheck %s
// RUN: kcompile-opt %s -p verify-launch-checks --split-input-file --verify-diagnostics | filecheck %s --check-prefix=BARE

host.func @cannot_fault(%x: !tensor.of<f32[4], cpu>) {
  host.launch @fill into (%x) {
    %zeros = loops.nest (set from 0.0) : !tensor.of<f32[4], cpu> {}
  }
  host.return
}
// CHECK-LABEL: @cannot_fault
// CHECK:      host.check
// CHECK-NEXT: host.return
// BARE: host.launch is not followed by host.check

// -----

// A library must not see what a failed kernel left behind, even one in a branch.
host.func @can_fault(%flag: i1, %index: i64, %x: !tensor.of<f32[4], cpu>) {
  %first = host.call "aten.msort.default"(%x) : !tensor.of<f32[4], cpu>
  host.if %flag {
    host.launch @check into () {
      loops.nest () {
        %row = loops.bound raise %index < 4
      }
    }
    host.yield
  } else {
    host.yield
  }
  %second = host.call "aten.msort.default"(%x) : !tensor.of<f32[4], cpu>
  host.return %second
}
// CHECK-LABEL: @can_fault
// CHECK-NEXT: %first = host.call
// CHECK-NEXT: host.check
// CHECK:        host.check
// CHECK-NEXT:   host.yield
// CHECK:      host.wait
// CHECK-NEXT: %second = host.call
// CHECK-NEXT: host.check
// CHECK-NEXT: host.return
// BARE: host.call is not followed by host.check

// -----

// A product takes any values. What it made of bad ones must not reach an argument, though.
host.func @overdue(%index: i64, %x: !tensor.of<f32[4, 4], cpu>) {
  host.launch @check into () {
    loops.nest () {
      %row = loops.bound raise %index < 4
    }
  }
  %square = host.call "aten.mm.default"(%x, %x) : !tensor.of<f32[4, 4], cpu>
  host.launch @fill into (%x) {
    %zeros = loops.nest (set from 0.0) : !tensor.of<f32[4, 4], cpu> {}
  }
  host.return
}
// CHECK-LABEL: @overdue
// CHECK:      host.check
// CHECK-NEXT: %square = host.call
// CHECK-NEXT: host.check
// CHECK-NEXT: host.wait
// CHECK-NEXT: host.launch @fill
// CHECK:      host.check
// CHECK-NEXT: host.return
// BARE: host.launch is not followed by host.check
