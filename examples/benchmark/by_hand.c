// Hand-written AVX-512 + OpenMP kernels: the practical limit for each workload.
// Fixed feature widths, two threads, no bounds checks, results into buffers the caller keeps.
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>
typedef int64_t i64;
typedef __m512 V;
#define LD _mm512_loadu_ps
#define ST _mm512_storeu_ps
#define S _mm512_set1_ps
#define NT _mm512_stream_ps
#define R4 for (int q = 0; q < 4; q++)
#define PF(p) __builtin_prefetch(p)
#define HALF(n) int t = omp_get_thread_num(); i64 lo = (n) * t / 2, hi = (n) * (t + 1) / 2

static inline V vexp(V x) {
  x = _mm512_max_ps(x, S(-104.f));
  V n = _mm512_roundscale_ps(x * 1.44269504f, 0), r = x - n * 0.693359375f + n * 2.12194440e-4f;
  V p = (((((r * 1.3888889e-3f + 8.3333338e-3f) * r + 4.1666668e-2f) * r + 0.16666667f) * r + .5f) * r + 1.f) * r + 1.f;
  return _mm512_scalef_ps(p, n);
}
static inline V silu(V x) { return x / (1.f + vexp(-x)); }

// ---- counting sort by destination. col gets the sources, or the edge ids if src is null ----
void to_csr(const i64 *src, const i64 *dst, i64 e, i64 n, int *ptr, int *col, int *count) {
#pragma omp parallel
  { HALF(e); int *c = count + t * n;
    memset(c, 0, n * 4);
    for (i64 k = lo; k < hi; k++) c[dst[k]]++;
#pragma omp barrier
#pragma omp single
    { int at = 0;
      for (i64 i = 0; i < n; i++) { int a = count[i], b = count[n + i]; ptr[i] = count[i] = at; count[n + i] = at + a; at += a + b; }
      ptr[n] = at; }
    if (src) for (i64 k = lo; k < hi; k++) col[c[dst[k]]++] = src[k];
    else for (i64 k = lo; k < hi; k++) col[c[dst[k]]++] = k; }
}

void gcn(const float *x, const int *ptr, const int *col, const float *bias, i64 n, float *inv, float *out) {
  for (i64 i = 0; i < n; i++) inv[i] = 1.f / sqrtf(ptr[i + 1] - ptr[i] + 1);
#pragma omp parallel for schedule(dynamic, 256)
  for (i64 i = 0; i < n; i++) {
    V a[4];
    R4 a[q] = LD(x + i * 64 + q * 16) * inv[i];
    for (int k = ptr[i]; k < ptr[i + 1]; k++) {
      i64 j = col[k];
      R4 PF(x + col[k + 12] * 64L + q * 16);
      R4 a[q] += LD(x + j * 64 + q * 16) * inv[j];
    }
    R4 ST(out + i * 64 + q * 16, a[q] * inv[i] + LD(bias + q * 16));
  }
}

static inline __m256 head_dots(const float *h, const float *att) {
  __m256 p[8];
  for (int k = 0; k < 8; k++) p[k] = _mm256_loadu_ps(h + k * 8) * _mm256_loadu_ps(att + k * 8);
  __m256 a = _mm256_hadd_ps(_mm256_hadd_ps(p[0], p[1]), _mm256_hadd_ps(p[2], p[3]));
  __m256 b = _mm256_hadd_ps(_mm256_hadd_ps(p[4], p[5]), _mm256_hadd_ps(p[6], p[7]));
  return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}
void gat(const float *h, const float *att_s, const float *att_d, const int *ptr, const int *col, i64 n, __m256 *ss, float *out) {
  __m512i spread[4];
  R4 spread[q] = _mm512_mask_set1_epi32(_mm512_set1_epi32(2 * q), 0xff00, 2 * q + 1);
#pragma omp parallel firstprivate(spread)
  {
#pragma omp for
    for (i64 i = 0; i < n; i++) ss[i] = head_dots(h + i * 64, att_s);
#pragma omp for schedule(dynamic, 128)
    for (i64 i = 0; i < n; i++) {
      __m256 d = head_dots(h + i * 64, att_d), m = _mm256_set1_ps(-1e30f);
      for (int k = ptr[i]; k < ptr[i + 1]; k++) m = _mm256_max_ps(m, ss[col[k]]);
      m += d; m = _mm256_max_ps(m, m * .2f);
      V a[4] = {0}, z = S(1e-16f);
      for (int k = ptr[i]; k < ptr[i + 1]; k++) {
        i64 j = col[k];
        R4 PF(h + col[k + 10] * 64L + q * 16);
        __m256 s = ss[j] + d;
        V w = vexp(_mm512_zextps256_ps512(_mm256_max_ps(s, s * .2f) - m));
        z += w;
        R4 a[q] += _mm512_permutexvar_ps(spread[q], w) * LD(h + j * 64 + q * 16);
      }
      z = 1.f / z;
      R4 { V v = a[q] * _mm512_permutexvar_ps(spread[q], z);
           ST(out + i * 64 + q * 16, _mm512_mask_mov_ps(v, _mm512_cmplt_ps_mask(v, S(0)), vexp(v) - 1.f)); }
    }
  }
}

void spmm(const i64 *ptr, const i64 *col, const float *val, const float *x, const float *bias, i64 n, float *out) {
  i64 last = ptr[n] - 1;
#pragma omp parallel for schedule(dynamic, 512)
  for (i64 i = 0; i < n; i++) {
    V a[4];
    R4 a[q] = LD(bias + q * 16);
    for (i64 k = ptr[i]; k < ptr[i + 1]; k++) {
      R4 PF(x + col[k + 16 < last ? k + 16 : last] * 64 + q * 16);
      R4 a[q] += LD(x + col[k] * 64 + q * 16) * val[k];
    }
    R4 NT(out + i * 64 + q * 16, _mm512_max_ps(a[q], S(0)));
  }
}

// ---- Lennard-Jones: atoms packed as xyz+type, runs of equal i found on the fly ----
#define TRANSPOSE(r) { V a = _mm512_unpacklo_ps(r[0], r[1]), b = _mm512_unpackhi_ps(r[0], r[1]), c = _mm512_unpacklo_ps(r[2], r[3]), d = _mm512_unpackhi_ps(r[2], r[3]); \
  r[0] = _mm512_shuffle_ps(a, c, 0x44); r[1] = _mm512_shuffle_ps(a, c, 0xee); r[2] = _mm512_shuffle_ps(b, d, 0x44); r[3] = _mm512_shuffle_ps(b, d, 0xee); }
void lj(const float *pos, const i64 *type, const i64 *I, const i64 *J, i64 e, i64 n, const float *box, const float *sig, const float *eps,
        __m128 *p, __m128 *priv, float *force, float *energy) {
  double total = 0;
#pragma omp parallel reduction(+ : total)
  { HALF(e); __m128 *f = priv + t * n;
    memset(f, 0, n * 16);
#pragma omp for
    for (i64 i = 0; i < n; i++) p[i] = (__m128){pos[3 * i], pos[3 * i + 1], pos[3 * i + 2], type[i]};
    float b[3] = {box[0], box[1], box[2]}, ib[3] = {1 / box[0], 1 / box[1], 1 / box[2]};
    V en = {0};
    for (i64 k = lo; k < hi;) {
      i64 i = I[k], end = k;
      for (__mmask8 same = 0xff; same == 0xff; end += __builtin_ctz(~(unsigned)same)) {
        __mmask8 in = hi - end >= 8 ? 0xff : (1 << (hi - end)) - 1;
        same = _mm512_mask_cmpeq_epi64_mask(in, _mm512_maskz_loadu_epi64(in, I + end), _mm512_set1_epi64(i));
      }
      __m128 pi = p[i]; int ti = 2 * type[i]; V fi[3] = {0};
      for (; k < end; k += 16) {
        __mmask16 live = end - k >= 16 ? 0xffff : (1 << (end - k)) - 1;
        i64 tail[16]; const i64 *j = J + k;
        if (k + 16 > e) { for (int l = 0; l < 16; l++) tail[l] = k + l < e ? J[k + l] : 0; j = tail; }
        V r[4];
        R4 r[q] = _mm512_insertf32x4(_mm512_insertf32x4(_mm512_insertf32x4(_mm512_castps128_ps512(p[j[q]]), p[j[4 + q]], 1), p[j[8 + q]], 2), p[j[12 + q]], 3);
        TRANSPOSE(r);
        __mmask16 tj = _mm512_cmpneq_ps_mask(r[3], S(0));
        for (int c = 0; c < 3; c++) { r[c] -= pi[c]; r[c] -= b[c] * _mm512_roundscale_ps(r[c] * ib[c], 0); }
        V r2 = r[0] * r[0] + r[1] * r[1] + r[2] * r[2];
        V inv = _mm512_maskz_div_ps(_mm512_mask_cmplt_ps_mask(live, r2, S(6.25f)), S(1), r2);
        V sg = _mm512_mask_blend_ps(tj, S(sig[ti]), S(sig[ti + 1])), ep = _mm512_mask_blend_ps(tj, S(eps[ti]), S(eps[ti + 1]));
        V s2 = sg * sg * inv, s6 = s2 * s2 * s2, es = ep * s6, g = 24.f * es * (2.f * s6 - 1.f) * inv;
        en += es * (s6 - 1.f);
        for (int c = 0; c < 3; c++) { r[c] *= g; fi[c] += r[c]; }
        TRANSPOSE(r);
        R4 { f[j[q]] += _mm512_castps512_ps128(r[q]); f[j[4 + q]] += _mm512_extractf32x4_ps(r[q], 1);
             f[j[8 + q]] += _mm512_extractf32x4_ps(r[q], 2); f[j[12 + q]] += _mm512_extractf32x4_ps(r[q], 3); }
      }
      k = end;
      f[i] -= (__m128){_mm512_reduce_add_ps(fi[0]), _mm512_reduce_add_ps(fi[1]), _mm512_reduce_add_ps(fi[2]), 0};
    }
    total += 4. * _mm512_reduce_add_ps(en);
#pragma omp barrier
#pragma omp for
    for (i64 i = 0; i < n; i++) for (int c = 0; c < 3; c++) force[3 * i + c] = priv[i][c] + priv[n + i][c]; }
  *energy = total;
}

// ---- cloud-in-cell on 64^3, spacing 0.5: private grids with a ghost cell in z, two z corners in one add. n % 32 == 0 ----
typedef float F2 __attribute__((vector_size(8), aligned(4), may_alias));
void pic(const float *pos, const float *charge, i64 n, float *priv, float *out) {
  enum { G = 64 * 64 * 65 };
#pragma omp parallel
  { HALF(n); float *g = priv + t * G;
    memset(g, 0, G * 4);
    for (i64 k0 = lo; k0 < hi; k0 += 64) {
      int at[4][64]; float w[4][128]; int m = hi - k0 < 64 ? hi - k0 : 64;
#pragma omp simd
      for (int l = 0; l < m; l++) {
        const float *p = pos + (k0 + l) * 3;
        float x = p[0] * 2, y = p[1] * 2, z = p[2] * 2, fx = floorf(x), fy = floorf(y), fz = floorf(z), c = charge[k0 + l] * 8;
        int ix = fx, iy = fy, iz = (int)fz & 63; x -= fx; y -= fy; z -= fz;
#pragma GCC unroll 4
        R4 { at[q][l] = (((ix + q / 2) & 63) * 64 + ((iy + q % 2) & 63)) * 65 + iz;
             float v = c * (q / 2 ? x : 1 - x) * (q % 2 ? y : 1 - y); w[q][2 * l] = v * (1 - z); w[q][2 * l + 1] = v * z; }
      }
      for (int l = 0; l < m; l++) R4 *(F2 *)(g + at[q][l]) += *(F2 *)(w[q] + 2 * l);
    }
#pragma omp barrier
#pragma omp for
    for (int c = 0; c < 4096; c++) {
      R4 ST(out + c * 64 + q * 16, LD(priv + c * 65 + q * 16) + LD(priv + G + c * 65 + q * 16));
      out[c * 64] += priv[c * 65 + 64] + priv[G + c * 65 + 64];
    } }
}

// ---- [b,12,256,256] softmax; hidden entries are neither read nor exponentiated ----
void masked_softmax(const float *x, const i64 *len, i64 b, float *out) {
#pragma omp parallel for schedule(dynamic, 256)
  for (i64 r = 0; r < b * 12 * 256; r++) {
    int n = r % 256 + 1 < len[r / 3072] ? r % 256 + 1 : len[r / 3072], c = (n + 15) / 16;
    V v[16], m = S(-1e30f), z = {0};
    for (int k = 0; k < c; k++) {
      PF(x + (r + 4) * 256 + k * 16);
      v[k] = _mm512_mask_loadu_ps(S(-1e30f), n - k * 16 >= 16 ? 0xffff : (1 << (n - k * 16)) - 1, x + r * 256 + k * 16);
      m = _mm512_max_ps(m, v[k]);
    }
    float top = _mm512_reduce_max_ps(m);
    for (int k = 0; k < c; k++) z += v[k] = _mm512_maskz_mov_ps(_mm512_cmpneq_ps_mask(v[k], S(-1e30f)), vexp(_mm512_max_ps((v[k] - top) * .125f, S(-80))));
    float inv = 1 / _mm512_reduce_add_ps(z);
    for (int k = 0; k < 16; k++) NT(out + r * 256 + k * 16, k < c ? (V)(v[k] * inv) : (V){0});
  }
}

// ---- 8 dimensions, 32 centres, n % 16 == 0 ----
void kmeans(const float *x, const float *c, i64 n, i64 *label, float *sum) {
  float total = 0;
#pragma omp parallel reduction(+ : total)
  { HALF(n / 16); V s = {0};
    __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    for (i64 i = lo; i < hi; i++) {
      V p[8], o[8], best = S(1e30f); __m512i arg = {0};
      for (int d = 0; d < 8; d++) p[d] = LD(x + i * 128 + d * 16);
      for (int round = 0; round < 3; round++) {
        R4 { o[q] = _mm512_permutex2var_ps(p[2 * q], even, p[2 * q + 1]); o[4 + q] = _mm512_permutex2var_ps(p[2 * q], odd, p[2 * q + 1]); }
        for (int d = 0; d < 8; d++) p[d] = o[d];
      }
#pragma GCC unroll 4
      for (int k = 0; k < 32; k++) {
        V a = {0};
        for (int d = 0; d < 8; d++) { V u = p[d] - c[k * 8 + d]; a += u * u; }
        arg = _mm512_mask_set1_epi32(arg, _mm512_cmplt_ps_mask(a, best), k); best = _mm512_min_ps(a, best);
      }
      s += best;
      _mm512_storeu_si512(label + i * 16, _mm512_cvtepi32_epi64(_mm512_castsi512_si256(arg)));
      _mm512_storeu_si512(label + i * 16 + 8, _mm512_cvtepi32_epi64(_mm512_extracti64x4_epi64(arg, 1)));
    }
    total += _mm512_reduce_add_ps(s); }
  *sum = total;
}

// ---- edge MLP: tiles of 48 edges stay in L1; a 6 x 64 register block does the products ----
#define TILE 48
static inline __attribute__((always_inline)) void block(const float *const *rows, const float *w, const float *start, int step, float *out) {
  V a[6][4];
#pragma GCC unroll 6
  for (int r = 0; r < 6; r++) R4 a[r][q] = LD(start + r * step + q * 16);
  for (int k = 0; k < 64; k++) {
    V b[4];
    R4 b[q] = LD(w + k * 64 + q * 16);
#pragma GCC unroll 6
    for (int r = 0; r < 6; r++) { V s = S(rows[r][k]); R4 a[r][q] = _mm512_fmadd_ps(s, b[q], a[r][q]); }
  }
#pragma GCC unroll 6
  for (int r = 0; r < 6; r++) R4 ST(out + r * 64 + q * 16, a[r][q]);
}
// hoist = 0 does the arithmetic as written. hoist = 1 moves the first layer from the edges to the nodes.
void edge_mlp(const float *x, const int *ptr, const int *col, i64 n, const float *w1, const float *b1, const float *w2, const float *b2,
              i64 hoist, float *ps, float *pd, float *out) {
  static const float zero[64];
#pragma omp parallel
  { float h[TILE * 64] __attribute__((aligned(64))), m[TILE * 64] __attribute__((aligned(64)));
    const float *rs[TILE], *rd[TILE], *rh[TILE]; int dst[TILE];
    for (int l = 0; l < TILE; l++) rh[l] = h + l * 64;
    if (hoist) {
#pragma omp for
      for (i64 i = 0; i < n; i += 6) {
        for (int l = 0; l < 6; l++) rs[l] = x + (i + l < n ? i + l : 0) * 64;
        block(rs, w1, zero, 0, ps + i * 64); block(rs, w1 + 4096, b1, 0, pd + i * 64);
      }
    }
    const float *from = hoist ? ps : x, *to = hoist ? pd : x;
#pragma omp for schedule(dynamic)
    for (i64 i0 = 0; i0 < n; i0 += 200) {
      i64 i1 = i0 + 200 < n ? i0 + 200 : n, i = i0;
      memset(out + i0 * 64, 0, (i1 - i0) * 256);
      for (int k = ptr[i0]; k < ptr[i1]; k += TILE) {
        int c = ptr[i1] - k < TILE ? ptr[i1] - k : TILE;
        for (int l = 0; l < TILE; l++) {
          while (l < c && ptr[i + 1] <= k + l) i++;
          dst[l] = i; rd[l] = to + i * 64; rs[l] = from + col[k + l] * 64L;
        }
        if (hoist) for (int l = 0; l < TILE; l++) R4 ST(h + l * 64 + q * 16, silu(LD(rs[l] + q * 16) + LD(rd[l] + q * 16)));
        else {
          for (int l = 0; l < c; l += 6) block(rs + l, w1, b1, 0, h + l * 64);
          for (int l = 0; l < c; l += 6) block(rd + l, w1 + 4096, h + l * 64, 64, h + l * 64);
          for (int l = 0; l < c * 4; l++) ST(h + l * 16, silu(LD(h + l * 16)));
        }
        for (int l = 0; l < c; l += 6) {
          for (int r = 0; r < 6; r++) R4 PF(from + col[k + TILE + l + r] * 64L + q * 16);
          block(rh + l, w2, b2, 0, m + l * 64);
        }
        for (int l = 0; l < c; l++) R4 { float *o = out + dst[l] * 64L + q * 16; ST(o, LD(o) + silu(LD(m + l * 64 + q * 16))); }
      }
    } }
}

// ---- tensor-product convolution: x [n,9,32], y [e,9], w [e,11,32] -> [n,35,32]. by_hand.py writes the unrolled bodies ----
#define X(i) LD(xe + i * 32)
#define W(p) LD(we + p * 32)
void tp(const float *x, const float *y, const float *w, const i64 *src, const int *ptr, const int *edge, i64 n, float *out) {
#pragma omp parallel for schedule(dynamic, 16)
  for (i64 i = 0; i < n; i++) {
    V acc[2][35] = {0};
    for (int k = ptr[i]; k < ptr[i + 1]; k++) {
      i64 e = edge[k]; const float *Y = y + e * 9;
      for (int l = 0; l < 22; l++) PF(w + edge[k + 3] * 352L + l * 16);
      for (int u = 0; u < 2; u++) {
        const float *xe = x + src[e] * 288 + u * 16, *we = w + e * 352 + u * 16; V *A = acc[u];
#include "tp_forward.h"
      }
    }
    for (int k = 0; k < 35; k++) for (int u = 0; u < 2; u++) ST(out + i * 1120 + k * 32 + u * 16, acc[u][k]);
  }
}
#define G(k) LD(ge + k * 32)
void tp_backward(const float *x, const float *y, const float *w, const i64 *src, const i64 *dst, const float *g, i64 edges, i64 n,
                 float *priv, float *dx, float *dy, float *dw) {
#pragma omp parallel
  { HALF(edges); float *mine = priv + t * n * 288;
    memset(mine, 0, n * 288 * 4);
    for (i64 e = lo; e < hi; e++) {
      const float *Y = y + e * 9; V DY[9] = {0}, dws[2][11];
      for (int l = 0; l < 22; l++) PF(w + (e + 3) * 352 + l * 16);
      for (int u = 0; u < 2; u++) {
        const float *xe = x + src[e] * 288 + u * 16, *we = w + e * 352 + u * 16, *ge = g + dst[e] * 1120 + u * 16;
        V DX[9] = {0}, *DW = dws[u];
#include "tp_backward.h"
        for (int k = 0; k < 9; k++) { float *o = mine + src[e] * 288 + k * 32 + u * 16; ST(o, LD(o) + DX[k]); }
      }
      for (int k = 0; k < 22; k++) NT(dw + e * 352 + k * 16, dws[k % 2][k / 2]);
      for (int k = 0; k < 9; k++) dy[e * 9 + k] = _mm512_reduce_add_ps(DY[k]);
    }
#pragma omp barrier
#pragma omp for
    for (i64 k = 0; k < n * 288; k++) dx[k] = priv[k] + priv[n * 288 + k]; }
}
