// RUN: kcompile-opt %s --print-op-generic | kcompile-opt | filecheck %s

host.func @types(%a: !tensor.of<f32[N, 64], "cuda:0", strides [1, N]>, %b: !tensor.of<bool[], cpu>,
                 %c: !tensor.of<c64[N, N], cpu, sparse_csr>, %d: !tensor.of<u8[2, N], cpu, strides [N, 1]>,
                 %e: !tensor.of<i64[(N + 1) * 2 - N, div(4 * N + 2, 2), mod(N, 3), min(N, 5), max(N, 0)], cpu>) {
  host.return
}
// CHECK-LABEL: @types
// CHECK-SAME: %a: !tensor.of<f32[N, 64], "cuda:0", strides [1, N]>, %b: !tensor.of<bool[], cpu>
// CHECK-SAME: %c: !tensor.of<c64[N, N], cpu, sparse_csr>, %d: !tensor.of<u8[2, N], cpu>
// CHECK-SAME: %e: !tensor.of<i64[N + 2, N * 2 + 1, mod(N, 3), min(N, 5), N], cpu>

host.func @scatter(%base: !tensor.of<f32[N], cpu>, %dst: !tensor.of<i64[E], cpu>, %w: !tensor.of<f32[E], cpu>) {
  %sum, %top = loops.nest (add from %base, max from -inf) : !tensor.of<f32[N], cpu>, !tensor.of<f32[], cpu> {
    loops.for %e < E {
      %key = loops.read %dst[%e]
      %later = loops.non_negative %e - 1
      %row = loops.bound wrap %key < N if %later
      %weight = loops.read %w[%e - 1] if %later
      schedule.prefetch %w[%e + 8]
      schedule.prefetch_result 0[%e + 8]
      loops.update 0[%row], %weight if %later
      loops.update 1[], %weight if %later
    }
  }
  host.return %sum, %top
}
// CHECK-LABEL: @scatter
// CHECK-NEXT: %sum, %top = loops.nest (add from %base, max from -inf) : !tensor.of<f32[N], cpu>, !tensor.of<f32[], cpu> {
// CHECK-NEXT:   loops.for %e < E {
// CHECK-NEXT:     %key = loops.read %dst[%e]
// CHECK-NEXT:     %later = loops.non_negative %e - 1
// CHECK-NEXT:     %row = loops.bound wrap %key < N if %later
// CHECK-NEXT:     %weight = loops.read %w[%e - 1] if %later
// CHECK-NEXT:     schedule.prefetch %w[%e + 8]
// CHECK-NEXT:     schedule.prefetch_result 0[%e + 8]
// CHECK-NEXT:     loops.update 0[%row], %weight if %later
// CHECK-NEXT:     loops.update 1[], %weight if %later

host.func @rows(%x: !tensor.of<f32[N, 8], cpu>) {
  %y = loops.nest (set) : !tensor.of<f32[N, 8], cpu> {
    loops.for %i < N {
      %sum, %low = loops.fold (add, min) %j < 8 from 0 to min(%i, 8) : f32, f32 {
        %term = loops.read %x[%i, %j]
        schedule.keep %term in row0
        loops.yield %term, %term
      }
      loops.for %k < 8 {
        %again = schedule.recall row0 : f32
        %running = loops.scan mul %again
        loops.update 0[%i, %k], %running
      }
    }
  }
  host.return %y
}
// CHECK-LABEL: @rows
// CHECK:      %sum, %low = loops.fold (add, min) %j < 8 from 0 to min(%i, 8) : f32, f32 {
// CHECK-NEXT:   %term = loops.read %x[%i, %j]
// CHECK-NEXT:   schedule.keep %term in row0
// CHECK-NEXT:   loops.yield %term, %term
// CHECK:      %again = schedule.recall row0 : f32
// CHECK-NEXT: %running = loops.scan mul %again

host.func @scalars(%keys: !tensor.of<i32[E], cpu>) {
  loops.nest () {
    %tiny = loops.constant 1.0e-30 : f32
    %zero = loops.constant -0.0 : f64
    %nan = loops.constant nan : bf16
    %yes = loops.constant true : i1
    %one = loops.constant 1 : i64
    %size = loops.index div(E, 2)
    %final = loops.while (%n = %size) {
      %again = loops.apply gt(%n, %one) : i1
      %half = loops.apply shr(%n, %one) : i64
      loops.yield %again, %half
    }
    %checked = loops.check %final, %yes else value "a \"{0}\"\n"(%one, %size)
  }
  %offsets, %order = loops.group raise %keys : !tensor.of<i64[11], cpu>, !tensor.of<i64[E], cpu>
  host.return
}
// CHECK-LABEL: @scalars
// CHECK:      %tiny = loops.constant 1.0e-30 : f32
// CHECK-NEXT: %zero = loops.constant -0.0 : f64
// CHECK-NEXT: %nan = loops.constant nan : bf16
// CHECK-NEXT: %yes = loops.constant true : i1
// CHECK:      %size = loops.index div(E, 2)
// CHECK-NEXT: %final = loops.while (%n = %size) {
// CHECK-NEXT:   %again = loops.apply gt(%n, %one) : i1
// CHECK:        loops.yield %again, %half
// CHECK:      %checked = loops.check %final, %yes else value "a \22{0}\22\0A"(%one, %size)
// CHECK:      %offsets, %order = loops.group raise %keys : !tensor.of<i64[11], cpu>, !tensor.of<i64[E], cpu>
