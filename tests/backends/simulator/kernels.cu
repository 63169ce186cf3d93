// Kernels for checking the simulator against a compiler other than ours. Those after "Planted faults" are wrong on
// purpose, each at the line that names its fault.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
typedef long long i64;
typedef unsigned long long u64;

__device__ i64 global_id() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL saxpy(const float* x, float* y, double a, i64 n) {
  for (i64 i = global_id(); i < n; i += (i64)gridDim.x * blockDim.x) y[i] = fmaf((float)a, x[i], y[i]);
}

KERNEL copy16(const float4* x, float4* y) { y[global_id()] = x[global_id()]; }

KERNEL strided(const float* x, float* y, i64 stride) { y[global_id()] = x[global_id() * stride]; }

KERNEL block_sum(const i64* x, u64* total, i64 n) {
  __shared__ i64 partial[8];
  i64 sum = global_id() < n ? x[global_id()] : 0;
  for (int d = 16; d; d >>= 1) sum += __shfl_down_sync(~0u, sum, d);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(total, partial[threadIdx.x]);
}

KERNEL warp_tools(const int* x, int* y) {
  int t = threadIdx.x, v = x[t], scan = v;
  for (int d = 1; d < 32; d *= 2) {
    int other = __shfl_up_sync(~0u, scan, d);
    if (t % 32 >= d) scan += other;
  }
  y[4 * t] = scan;
  y[4 * t + 1] = __shfl_sync(~0u, v, 3, 8);
  y[4 * t + 2] = __shfl_xor_sync(~0u, v, 5);
  y[4 * t + 3] = __popc(__ballot_sync(~0u, v > 0));
}

template <int PAD>
__device__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][32 + PAD];
  tile[threadIdx.y][threadIdx.x] = x[threadIdx.y * 32 + threadIdx.x];
  __syncthreads();
  y[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
KERNEL transpose_padded(const float* x, float* y) { transpose<1>(x, y); }
KERNEL transpose_conflicting(const float* x, float* y) { transpose<0>(x, y); }

KERNEL collatz(i64* steps) {
  int count = 0;
  for (i64 v = global_id() + 1; v != 1; count++) v = v % 2 ? 3 * v + 1 : v / 2;
  steps[global_id()] = count + __shfl_xor_sync(~0u, count, 1);
}

KERNEL integers(const i64* a, const i64* b, i64* y) {
  i64 i = global_id(), p = a[i], q = b[i];
  i64 results[] = {p / q, p % q, __mul64hi(p, q), (i64)__umul64hi(p, q), p >> (q & 63), (int)p / 7, __clzll(p),
                   (signed char)p, __brev(p), __byte_perm(p, q, 0x5140), __funnelshift_l(p, q, 9), __ffs(p)};
  for (int k = 0; k < 12; k++) y[12 * i + k] = results[k];
}

KERNEL roundings(const float* a, const float* b, float* y) {
  i64 i = global_id();
  y[4 * i] = __fadd_rd(a[i], b[i]);
  y[4 * i + 1] = __fadd_ru(a[i], b[i]);
  y[4 * i + 2] = __fmaf_rn(a[i], b[i], -__fmul_rn(a[i], b[i]));
  y[4 * i + 3] = __float2int_rz(a[i] * 1e10f);
}

KERNEL halves(const __half2* a, const __nv_bfloat16* b, __half2* y, __nv_bfloat16* z) {
  i64 i = global_id();
  y[i] = __hmul2(a[i], a[i]);
  z[i] = __float2bfloat16(__bfloat162float(b[i]) * 1.7f);
}

template <typename T>
__device__ void maths(const T* x, T* y) {
  i64 i = global_id();
  T v = x[i];
  T results[] = {exp(v), log(fabs(v)), sin(v), tanh(v), erf(v), pow(fabs(v), (T)1.7), fmod(v, (T)3), atan(v)};
  for (int k = 0; k < 8; k++) y[8 * i + k] = results[k];
}
KERNEL maths32(const float* x, float* y) { maths(x, y); }
KERNEL maths64(const double* x, double* y) { maths(x, y); }

KERNEL tickets(int* counter, int* y) { y[global_id()] = atomicAdd(counter, 1); }

KERNEL product(const int* x, int* y) {
  int seen = 1, expected;
  do {
    expected = seen;
    seen = atomicCAS(y, expected, expected * x[global_id()]);
  } while (seen != expected);
}

KERNEL float_sum(const float* x, float* y) { atomicAdd(y, x[global_id()]); }

// Planted faults

KERNEL past_the_end(float* y, i64 n) {
  if (global_id() <= n) y[global_id()] = 1;  // past_the_end
}

KERNEL before_the_start(const float* x, float* y) {
  y[global_id()] = x[global_id() - 1];  // before_the_start
}

KERNEL shared_overflow(float* y, i64 shift) {
  __shared__ float first[64], second[64];
  second[threadIdx.x] = 2;
  first[threadIdx.x + shift] = 1;  // shared_overflow
  __syncthreads();
  y[threadIdx.x] = first[63 - threadIdx.x] + second[63 - threadIdx.x];
}

KERNEL misaligned(const float* x, float4* y) {
  y[global_id()] = ((const float4*)(x + 1))[global_id()];  // misaligned
}

KERNEL unwritten_shared(float* y) {
  __shared__ float tile[64];
  if (threadIdx.x < 63) tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  y[threadIdx.x] = tile[63 - threadIdx.x];  // unwritten_shared
}

KERNEL missing_barrier(float* y) {
  __shared__ float tile[64];
  tile[threadIdx.x] = threadIdx.x;
  y[threadIdx.x] = tile[63 - threadIdx.x];  // missing_barrier
}

KERNEL lost_update(float* y) {
  y[global_id() / 2] += 1;  // lost_update
}

KERNEL across_blocks(float* x, float* y) {
  x[global_id()] = 1;
  __syncthreads();
  y[global_id()] = x[127 - global_id()];  // across_blocks
}

KERNEL atomic_and_plain(float* x, float* y) {
  if (global_id() == 100) atomicAdd(x, 1);
  y[global_id()] = x[global_id() % 64];  // atomic_and_plain
}

KERNEL divergent_barrier(float* y) {
  if (threadIdx.x < 40) {
    __syncthreads();  // divergent_barrier
  }
  y[threadIdx.x] = 1;
}

KERNEL divergent_shuffle(int* y) {
  if (threadIdx.x < 40) asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+r"(y[threadIdx.x]));  // divergent_shuffle
}

extern "C" __global__ void __launch_bounds__(128) bounded(float* y) { y[global_id()] = 1; }
