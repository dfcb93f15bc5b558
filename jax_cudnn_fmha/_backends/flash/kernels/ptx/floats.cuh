// The floats in which arrays may come, under NumPy's names.
#pragma once

#include "ptx/basics.cuh"

using float32 = float;
using float64 = double;
enum class bfloat16 : unsigned short {};
enum class float16 : unsigned short {};
enum class float8_e4m3fn : unsigned char {};
enum class float8_e5m2 : unsigned char {};
using int8 = signed char;

DEVICE float widen(float32 x) { return x; }
DEVICE float widen(float64 x) { return x; }
DEVICE float widen(bfloat16 x) { return __uint_as_float(u32(x) << 16); }

DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<unsigned short>(x)));
  return wide;
}

DEVICE float widen(float8_e5m2 x) { return widen(float16(u32(x) << 8)); }

// Two neighbouring elements in one register.
DEVICE float2 unpack(u32 pair, bfloat16) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

DEVICE float2 unpack(u32 pair, float16) {
  return {widen(float16(pair & 0xFFFF)), widen(float16(pair >> 16))};
}

// Four neighbours as two pairs of float16s, which hold them exactly.
DEVICE uint2 in_float16(u32 four, float8_e5m2) {
  return {__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};
}

// Ampere has no instruction for it. In the high bytes of a pair, the bits read as 2^-8 of the
// number once they are one place lower. Only NaN's then carry into the exponent's top bit, and so
// stay NaN.
DEVICE u32 from_high_e4m3(u32 pair) {
  const u32 magnitudes = pair >> 1 & 0x3F803F80;
  pair = (pair & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000);
  asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));
  return pair;
}

DEVICE uint2 in_float16(u32 four, float8_e4m3fn) {
  if constexpr (kIsPortable) {
    const uint2 high = in_float16(four, float8_e5m2{});
    return {from_high_e4m3(high.x), from_high_e4m3(high.y)};
  } else {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
  }
}

DEVICE float widen(float8_e4m3fn x) { return unpack(in_float16(u32(x), x).x, float16{}).x; }

// As the low byte of 1024, an integer plus 128 adds itself. Then 1152 comes off.
DEVICE uint2 in_float16(u32 four, int8) {
  four ^= 0x80808080;
  uint2 pairs = {__byte_perm(four, 0x64, 0x4140), __byte_perm(four, 0x64, 0x4342)};
  asm("sub.f16x2 %0, %0, %2; sub.f16x2 %1, %1, %2;"
      : "+r"(pairs.x), "+r"(pairs.y)
      : "r"(0x64806480));
  return pairs;
}

// For a pair of float16s with at most eight significant bits.
DEVICE u32 exactly(u32 pair, float16) { return pair; }

DEVICE u32 exactly(u32 pair, bfloat16) {
  const float2 wide = unpack(pair, float16{});
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

// Eight neighbours of 8 bits as 16-bit floats, which hold them exactly.
template <typename To, typename From>
DEVICE uint4 widened(u32 first, u32 second) {
  const uint2 x = in_float16(first, From{}), y = in_float16(second, From{});
  return {exactly(x.x, To{}), exactly(x.y, To{}), exactly(y.x, To{}), exactly(y.y, To{})};
}

// Rounds four neighbours into one register.
DEVICE u32 in_e4m3(float2 first, float2 second) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(first.x), "f"(first.y), "f"(second.x), "f"(second.y));
  return four;
}

// A power of two, in units of which numbers up to `peak` fill float16's range. It is always finite.
struct Scale {
  float unit, inverse;

  DEVICE explicit Scale(float peak) {
    const u32 exponent = max(__float_as_uint(peak) >> 23, 15u) - 14;
    unit = __uint_as_float(exponent << 23), inverse = __uint_as_float((254 - exponent) << 23);
  }
};

// Two neighbours as a pair of float16s, and a pair with what that rounding took from them.
DEVICE uint2 in_two_parts(float first, float second) {
  const u32 high = pack(first, second);
  const float2 rounded = unpack(high, float16{});
  return {high, pack(first - rounded.x, second - rounded.y)};
}

DEVICE void narrow(float32& to, float x) { to = x; }

DEVICE void narrow(bfloat16& to, float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  to = bfloat16(bits);
}

DEVICE void narrow(float16& to, float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  to = float16(bits);
}

// An atomic addition to global memory, which nothing waits for.
DEVICE void add_atomically(float* to, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" : : "l"(to), "f"(x));
}
