// What every generated kernel starts with. It includes nothing, so NVRTC needs no toolkit.
#define DEVICE static __device__ __forceinline__
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
template <class T, int N> struct __align__(sizeof(T) * N) __attribute__((may_alias)) Words { T at[N]; };
struct __align__(64) TensorMap { u64 opaque[16]; };

// Integers, with Python's rounding. Division by 0 gives 0, and the minimum divided by -1 wraps.
template <class T, class U> DEVICE T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return b ? (T)(0 - (U)a) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> DEVICE T floor_modulo(T a, T b) {
  if (b == 0 || b == -1) return 0;
  T r = a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
template <class T, class U> DEVICE T ceil_divide(T a, T b) {
  if (b == 0 || (b < 1 && b == (T)-1)) return b ? (T)(0 - (U)a) : 0;
  return a / b + (a % b != 0 && (a < 1) == (b < 1));
}
template <class T, class U> DEVICE T integer_power(T base, T exponent) {
  if (exponent < 1 && exponent != 0) return base == 1 || base == (T)-1 ? (exponent & 1 ? base : 1) : 0;
  U result = 1;
  for (U square = base; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return result;
}
template <class T, class U> DEVICE T common_divisor(T a, T b) {
  U x = a < 1 ? 0 - (U)a : a, y = b < 1 ? 0 - (U)b : b;
  while (y) { U rest = x % y; x = y; y = rest; }
  return x;
}
// From a float's estimate, one step of Newton's method gives the root or the integer after it.
template <class T, class U> DEVICE T integer_root(T n) {
  if (n < 1) return 0;
  U root = sqrtf((float)n);
  root = (root + (U)n / root) / 2;
  return root - (root > (U)n / root);
}
// These two loops end within 66 trips, since by then the product has wrapped to 0, or overflowed.
template <class T, class U> DEVICE T permutations(T n, T k) {
  if ((k < 1 && k != 0) || k > n) return 0;
  U product = 1;
  for (; k && product; --k, --n) product *= (U)n;
  return product;
}
template <class T> DEVICE T combinations(T n, T k) {
  if ((k < 1 && k != 0) || k > n) return 0;
  u64 greatest = ~0ull >> (64 - 8 * sizeof(T) + ((T)-1 < 1)), count = k < n - k ? k : n - k, result = 1;
  for (u64 i = 1; i <= count; ++i) {
    u64 factor = (u64)n - count + i, whole = result / i, rest = result % i * factor / i;
    if (__umul64hi(whole, factor) || whole * factor > greatest - rest) return greatest;
    result = whole * factor + rest;
  }
  return result;
}
DEVICE u64 opaque_sum(u64 a, u64 b) { asm("add.u64 %0, %0, %1;" : "+l"(a) : "l"(b)); return a; }
DEVICE u32 opaque_negation(u32 a) { asm("not.b32 %0, %0; add.s32 %0, %0, 1;" : "+r"(a)); return a; }
DEVICE i32 opaque_abs(i32 a) { asm("abs.s32 %0, %0;" : "+r"(a)); return a; }
DEVICE u32 and_xor(u32 a, u32 b, u32 c) { asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c)); return a; }
DEVICE int count_ones(u32 x) { return __popc(x); }
DEVICE int count_ones(u64 x) { return __popcll(x); }
DEVICE int leading_zeros(u32 x) { return __clz(x); }
DEVICE int leading_zeros(u64 x) { return __clzll(x); }

// Floats.
template <class T> DEVICE T floor_remainder(T a, T b) {
  T r = fmod(a, b);
  return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;
}
template <class T> DEVICE T floor_quotient(T a, T b) {
  if (b == 0) return a / b;
  T r = fmod(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)), whole = floor(q);
  return q == 0 ? copysign((T)0, a / b) : whole + (q - whole > (T)0.5);
}
template <class T> DEVICE T fraction(T x) { T whole = trunc(x); return copysign(x == whole ? (T)0 : x - whole, x); }
template <class T> struct Split { T mantissa; int exponent; };
template <class T> DEVICE Split<T> split(T x) {
  int exponent;
  T mantissa = frexp(x, &exponent);
  return x == 0 || x - x != 0 ? Split<T>{x, 0} : Split<T>{mantissa, exponent};
}
DEVICE float times_power(float x, int n) { return x * __int_as_float((n + 127) << 23); }
DEVICE double times_power(double x, int n) { return x * __longlong_as_double((i64)(n + 1023) << 52); }
// The first product is normal and exact, so a subnormal result is rounded only once.
template <class T> DEVICE T scaled(T x, int n) {
  Split<T> parts = split(x);
  int limit = sizeof(T) == 4 ? 240 : 2000, exponent = max(min(parts.exponent + n, limit), -limit);
  return times_power(times_power(parts.mantissa, exponent / 2), exponent - exponent / 2);
}
DEVICE float least(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float greatest(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE double least(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }
DEVICE double greatest(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }
DEVICE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

// For results that are rounded to 16 bits or fewer, an error of 1e-5 does not show, and these take half the work.
DEVICE float exp_roughly(float x) { x *= 1.44269504f; asm("ex2.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float div_roughly(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
// In `a / (1 + exp(x))` the sum hides a tiny exp, and is never tiny itself. A quarter of it has a normal reciprocal.
DEVICE float exp_beside_one(float x) { return fast_exp2(x * 1.44269504f); }
DEVICE float div_by_one_or_more(float a, float b) { return a * 0.25f * fast_reciprocal(b * 0.25f); }
DEVICE float erf_roughly(float x) {  // the polynomial is a minimax fit to log2(erfc(t)) / t on [0, 4]
  float t = fminf(fabsf(x), 4), p = fmaf(1.50229956e-4f, t, -7.72555068e-4f);
  p = fmaf(fmaf(fmaf(fmaf(fmaf(p, t, -1.58041762e-3f), t, 2.86704972e-2f), t, -0.148560569f), t, -0.918417513f), t, -1.62790775f);
  float far = copysignf(1 - fast_exp2(p * t), x);
  return fabsf(x) >= 0x1p-7f ? far : x * 1.12837917f;
}
// This one errs by up to 2^-11, so it has a stricter rule, in transforms/fast_tanh.py.
DEVICE float tanh_roughly(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }

// Many elements over one divisor: one reciprocal, then a multiplication and one correcting step for each.
// The scale keeps the reciprocal normal. The correction is NaN beside an infinity, and loses the sign of a zero.
struct Divisor { float value, inverse, scale; };
DEVICE Divisor prepare_divisor(float b) {
  float scale = fabsf(b) > 0x1p124f ? 0x1p-24f : fabsf(b) < 0x1p-124f ? 0x1p24f : 1.0f;
  return {b * scale, __frcp_rn(b * scale), scale};
}
DEVICE float divide_roughly(float a, Divisor b) { return a * b.inverse * b.scale; }
DEVICE float divide(float a, Divisor b) {
  float rough = a * b.inverse, fine = fmaf(fmaf(-rough, b.value, a), b.inverse, rough);
  return (fine < rough || fine > rough ? fine : rough) * b.scale;
}

// From 32 bits, since the conversions from narrower integers run at a quarter of the speed.
DEVICE float from_small_integer(i32 x) { float r; asm("cvt.rn.f32.s32 %0, %1;" : "=f"(r) : "r"(x)); return r; }

// Narrow floats are held as their bits.
DEVICE float from_float16(u16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
DEVICE float from_bfloat16(u16 x) { return __uint_as_float((u32)x << 16); }
DEVICE float from_float8_e5m2(u8 x) { return from_float16(x << 8); }
DEVICE float from_float8_e4m3fn(u8 x) {
  return from_float16((x & 127) == 127 ? 0x7e00 : (x & 128) << 8 | (x & 127) << 7) * 256;
}
DEVICE u32 pair_float16(float low, float high) {
  u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
}
DEVICE u32 pair_bfloat16(float low, float high) {
  u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
}
DEVICE u32 fma_float16x2(u32 a, u32 b, u32 c) { asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
DEVICE u32 fma_bfloat16x2(u32 a, u32 b, u32 c) { asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
DEVICE u32 round_off(u32 bits, int count) { return (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count; }
// Below the least normal value, adding a number whose last bit is worth the least subnormal does the rounding.
template <int FRACTION, int BIAS, u32 TOP> DEVICE u8 to_float8(float x) {
  float size = fabsf(x), grain = __uint_as_float((127 + 24 - BIAS - FRACTION) << 23);
  u32 small = __float_as_uint(size + grain) - __float_as_uint(grain);
  u32 normal = min(round_off(__float_as_uint(size), 23 - FRACTION) - ((127 - BIAS) << FRACTION), TOP);
  return x != x ? 127 : (size < __uint_as_float((128 - BIAS) << 23) ? small : normal) | __float_as_uint(x) >> 24 & 128;
}
DEVICE u8 to_float8_e4m3fn(float x) { return to_float8<3, 7, 0x7e>(x); }
DEVICE u8 to_float8_e5m2(float x) { return to_float8<2, 15, 0x7c>(x); }
// Since sm_89, one instruction converts two. It saturates, so an e5m2 that overflows is then stepped up to infinity.
DEVICE u32 halves(u16 low, u16 high) { u32 r; asm("mov.b32 %0, {%1, %2};" : "=r"(r) : "h"(low), "h"(high)); return r; }
DEVICE u16 pair_float8_e4m3fn(float low, float high) {
  u16 r; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low)); return r;
}
DEVICE u16 pair_float8_e5m2(float low, float high) {
  u16 r; asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r + (fabsf(low) >= 61440) + (fabsf(high) >= 61440 ? 256 : 0);
}
DEVICE u32 widen_e4m3_pair(u16 x) { u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(x)); return r; }
DEVICE float to_tfloat32(float x) {
#if __CUDA_ARCH__ >= 900
  u32 bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
#else
  return __uint_as_float(x != x ? 0x7fc00000 : round_off(__float_as_uint(x), 13) << 13);
#endif
}
// Toward zero, with the last bit set if inexact, so that rounding once more is still right.
DEVICE float sticky(float x, bool inexact) { return __uint_as_float(__float_as_uint(x) | inexact); }
DEVICE float round_to_odd(double x) { float r = __double2float_rz(x); return sticky(r, x == x && r != x); }
DEVICE float round_to_odd(i64 x) { float r = __ll2float_rz(x); return sticky(r, (i64)r != x); }
DEVICE float round_to_odd(u64 x) { float r = __ull2float_rz(x); return sticky(r, (u64)r != x); }

DEVICE u64 matrix_descriptor(u32 address, u64 rest) { return (address & 0x3FFFF) >> 4 | rest; }

template <class T, int N> DEVICE void clear(T (&array)[N]) {
#pragma unroll (N <= 256 ? N : 1)
  for (int i = 0; i < N; ++i) array[i] = 0;
}

DEVICE i64 ticket_of(u64 ticket, u64 base) { return base ? ticket + *(const i64*)base : ticket; }
DEVICE bool has_reported(i64* claims, i64 ticket) { return ((volatile i64*)claims)[ticket & SLOTS - 1] == ticket; }
template <class... Numbers> DEVICE void report(i64* claims, i64* reports, i64 ticket, Numbers... numbers) {
  i64 slot = ticket & SLOTS - 1;
  if (has_reported(claims, ticket) || atomicExch((u64*)claims + slot, ticket) == ticket) return;
  volatile i64* row = reports + (1 + slot) * REPORT_ROW;
  *row = ticket;
  ((*++row = numbers), ...);
  *(volatile i64*)reports = 1;
}
DEVICE void record(i64* records, i64 ticket, i64 block, i64 sequence, i64 message, i64 position, u64 bits) {
  u64 number = atomicAdd((u64*)records, 1ull);
  if (number >= MAX_RECORDS) return;
  i64* row = records + (1 + number) * RECORD_ROW;
  row[0] = ticket; row[1] = block; row[2] = sequence; row[3] = message; row[4] = position; row[5] = bits;
}
