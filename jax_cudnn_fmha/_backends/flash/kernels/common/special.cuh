// The special functions of `lax` that C++ lacks or has too slow. Tests compile them for the host.
#pragma once

#include "common/scalar.cuh"

template <typename T>
DEVICE T not_a_number() {
  return bit_cast<float>(0x7FC00000);
}

// tanh with a relative error below 1e-6. CUDA's has a branch, which keeps scores from overlapping.
// This accuracy makes a cap written as a score_mod 5% slower than on cuDNN (1.59 ms against 1.51 on
// an H100). `logits_soft_cap` takes the approximate instruction in 16 bits.
DEVICE float tanh_of_score(float x) {
  const float z = x * x, far = fmaf(fast_reciprocal(fast_exp2(fabsf(x) * 2.88539008f) + 1), -2, 1);
  const float series = fmaf(z, fmaf(z, fmaf(z, 62.f / 2835, -17.f / 315), 2.f / 15), -1.f / 3);
  return fabsf(x) < 0.3f ? fmaf(x * z, series, x) : copysignf(far, x);
}

// Hurwitz's zeta function, by the Euler-Maclaurin formula after nine terms.
template <typename T>
DEVICE T zeta(T s, T q) {
  if (s == 1) return 1 / (s - 1);
  if (!(s > 1) || (q <= 0 && s != floor(s))) return not_a_number<T>();
  if (q <= 0 && q == floor(q)) return fmod(s, T(2)) == 0 ? 1 / (q - q) : not_a_number<T>();
  T sum = 0;
#pragma unroll 1
  for (int i = 0; i < 9; ++i) sum += pow(q, -s), q += 1;
  const T step = 1 / (q * q);
  const auto factor = [&](int k) { return (s + (2 * k - 1)) * (s + 2 * k) * step; };
  // Each constant is a Bernoulli number over its index's factorial.
  T tail = T(-691. / 1307674368000);
  tail = T(1. / 47900160) + tail * factor(5);
  tail = T(-1. / 1209600) + tail * factor(4);
  tail = T(1. / 30240) + tail * factor(3);
  tail = T(-1. / 720) + tail * factor(2);
  tail = T(1. / 12) + tail * factor(1);
  return sum + pow(q, -s) * (q / (s - 1) + T(0.5) + tail * s / q);
}

template <typename T>
DEVICE T digamma(T x) {
  constexpr T kPi = T(3.14159265358979323846);
  if (x <= 0 && x == floor(x)) return x == 0 ? -1 / fabs(x) : not_a_number<T>();
  T sum = 0;
  if (x < 0) sum = -kPi / tan(kPi * (x - rint(x))), x = 1 - x;
#pragma unroll 1
  for (; x < 12; x += 1) sum -= 1 / x;
  const T z = 1 / (x * x);
  const T tail = T(1. / 12) - z * (T(1. / 120) - z * (T(1. / 252) - z * (T(1. / 240) - z / 132)));
  return sum + log(x) - T(0.5) / x - z * tail;
}

template <typename T>
DEVICE T polygamma(T n, T x) {
  if (n == 0) return digamma(x);
  if (n < 0 || n != floor(n)) return not_a_number<T>();
  return (2 * fmod(n, T(2)) - 1) * exp(lgamma(n + 1)) * zeta(n + 1, x);
}

// 1 / (first + a(1) / (b(1) + a(2) / (b(2) + ...))) by Lentz's method. `step` gives a(k) and b(k).
template <typename T, typename Step>
DEVICE T continued_fraction(T first, Step step) {
  constexpr T kTiny = T(1e-30), kEpsilon = T(sizeof(T) == 8 ? 3e-16 : 1.2e-7);
  const auto nonzero = [&](T x) { return fabs(x) < kTiny ? kTiny : x; };
  T above = 1 / kTiny, below = 1 / nonzero(first), result = below;
#pragma unroll 1
  for (int k = 1; k < 2000; ++k) {
    T a, b;
    step(k, a, b);
    below = 1 / nonzero(b + a * below), above = nonzero(b + a / above);
    result *= above * below;
    if (!(fabs(above * below - 1) > kEpsilon)) break;
  }
  return result;
}

// The regularised incomplete gamma function, below x or above it.
template <bool kIsUpper, typename T>
DEVICE T incomplete_gamma(T a, T x) {
  if (!(a >= 0 && x >= 0) || a + x == 0) return not_a_number<T>();
  if (x == 0 || x - x != 0) return (x == 0) == kIsUpper;
  const T factor = exp(a * log(x) - x - lgamma(a));
  if (x > 1 && x > a) {
    const T upper = factor * continued_fraction(x + 1 - a, [&](int k, T& top, T& bottom) {
                      top = k * (a - k), bottom = x + 1 - a + 2 * k;
                    });
    return kIsUpper ? upper : 1 - upper;
  }
  T term = 1 / a, sum = term;
#pragma unroll 1
  for (int k = 1; k < 2000 && sum + term > sum; ++k) term *= x / (a + k), sum += term;
  const T lower = a == 0 ? 1 : factor * sum;
  return kIsUpper ? 1 - lower : lower;
}

template <typename T>
DEVICE T incomplete_beta(T a, T b, T x) {
  if (!(a > 0 && b > 0 && x >= 0 && x <= 1)) return not_a_number<T>();
  const bool is_mirrored = x > (a + 1) / (a + b + 2);
  const T factor = exp(a * log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a) - lgamma(b));
  const T p = is_mirrored ? b : a, q = is_mirrored ? a : b, y = is_mirrored ? 1 - x : x;
  const T part = factor / p * continued_fraction(T(1), [&](int k, T& top, T& bottom) {
                   const int m = k / 2;
                   top =
                       (k % 2 ? -(p + m) * (p + q + m) : m * (q - m)) * y / ((p + k - 1) * (p + k)),
                   bottom = 1;
                 });
  return is_mirrored ? 1 - part : part;
}

// exp(-|x|) times the modified Bessel function of order 0 or 1, by its power or asymptotic series.
template <int kOrder, typename T>
DEVICE T scaled_bessel(T x) {
  const T size = fabs(x);
  const bool is_near = size < 18;
  T term = is_near ? exp(-size) * (kOrder ? size / 2 : 1) : 1 / sqrt(T(6.283185307179586) * size);
  T sum = term;
#pragma unroll 1
  for (int k = 1; k < 36; ++k) {
    term *= is_near ? size * size / (4 * k * (k + kOrder))
                    : ((2 * k - 1) * (2 * k - 1) - 4 * kOrder) / (8 * k * size);
    sum += term;
  }
  return kOrder ? copysign(sum, x) : sum;
}

DEVICE u32 bits_of(float x) { return bit_cast<u32>(x); }
DEVICE u64 bits_of(double x) { return bit_cast<u64>(x); }

// lax.reduce_precision: ties round to even, and what the exponent cannot hold is infinite or zero.
template <int kExponentBits, int kMantissaBits, typename T>
DEVICE T reduce_precision(T x) {
  constexpr int kMantissa = sizeof(T) == 8 ? 52 : 23, kExponent = kBitsOf<T> - 1 - kMantissa;
  using Bits = decltype(bits_of(x));
  Bits bits = bits_of(fabs(x));
  if constexpr (kMantissaBits < kMantissa) {
    constexpr Bits kLast = Bits{1} << (kMantissa - kMantissaBits);
    bits = bits + kLast / 2 - ((bits & kLast) == 0) & ~(kLast - 1);
  }
  if constexpr (kExponentBits < kExponent) {
    constexpr int kBias = (1 << kExponent - 1) - 1, kReach = (1 << kExponentBits - 1) - 1;
    const int exponent = int(bits >> kMantissa) - kBias;
    if (exponent > kReach) bits = Bits{2 * kBias + 1} << kMantissa;
    if (exponent <= -kReach) bits = 0;
  }
  return x != x ? x : copysign(bit_cast<T>(bits), x);
}
