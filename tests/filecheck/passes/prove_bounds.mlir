// RUN: kcompile-opt %s -p prove-bounds --split-input-file --verify-diagnostics | filecheck %s

// A reversed read, and a shifted one under its mask, need no check.
host.func @proven(%x: !tensor.of<f32[N], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N], cpu> {
    loops.for %i < N {
      %reversed = loops.read %x[N - 1 - %i]
      %inside = loops.non_negative %i - 1
      %before = loops.read %x[%i - 1] if %inside
      %chosen = loops.apply select(%inside, %before, %reversed) : f32
      loops.update 0[%i], %chosen
    }
  }
  host.return %y
}
// CHECK-LABEL: @proven
// CHECK-NEXT: loops.nest

// -----

host.func @depends_on_sizes(%x: !tensor.of<f32[N], cpu>, %like: !tensor.of<f32[M], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[M], cpu> {
    loops.for %i < M {
      %element = loops.read %x[%i]
      loops.update 0[%i], %element
    }
  }
  host.return %y
}
// CHECK-LABEL: @depends_on_sizes
// CHECK-NEXT: %[[FITS:.*]] = host.number "operator.ge"(size({{.*}}-M + N{{.*}}), 0) : i1
// CHECK-NEXT: host.require %[[FITS]] else bounds
// CHECK-NEXT: loops.nest

// -----

host.func @read_past_the_end(%x: !tensor.of<f32[8], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[8], cpu> {
    loops.for %i < 8 {
      %element = loops.read %x[%i + 1]
      loops.update 0[%i], %element
    }
  }
  host.return %y
}
// CHECK: BoundsError: an access is outside its tensor

// -----

host.func @bounded_by_another_size(%keys: !tensor.of<i64[8], cpu>) {
  %y = loops.nest (add from 0) : !tensor.of<i64[4], cpu> {
    loops.for %i < 8 {
      %key = loops.read %keys[%i]
      %row = loops.bound raise %key < 5
      loops.update 0[%row], %key
    }
  }
  host.return %y
}
// CHECK: BoundsError: an access is outside its tensor
