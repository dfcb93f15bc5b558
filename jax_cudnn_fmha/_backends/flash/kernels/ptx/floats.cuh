// The floats in which arrays may come, under NumPy's names.
#pragma once

#include "ptx/basics.cuh"

using float32 = float;
using float64 = double;
enum class bfloat16 : unsigned short {};
enum class float16 : unsigned short {};
enum class float8_e4m3fn : unsigned char {};
enum class float8_e5m2 : unsigned char {};

DEVICE float widen(float32 x) { return x; }
DEVICE float widen(float64 x) { return x; }
DEVICE float widen(bfloat16 x) { return __uint_as_float(u32(x) << 16); }

DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<unsigned short>(x)));
  return wide;
}

DEVICE float widen(float8_e5m2 x) { return widen(float16(u32(x) << 8)); }

DEVICE float widen(float8_e4m3fn x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(x)));
  return widen(float16(pair & 0xFFFF));
}

// Two neighbouring elements in one register.
DEVICE float2 unpack(u32 pair, bfloat16) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

DEVICE float2 unpack(u32 pair, float16) {
  return {widen(float16(pair & 0xFFFF)), widen(float16(pair >> 16))};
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
