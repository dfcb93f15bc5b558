// Conversions between float and the bits of the 16-bit floats, rounding to nearest even.
#pragma once

namespace emulator {

inline float AsFloat(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned AsBits(float x) { return __builtin_bit_cast(unsigned, x); }

// What PTX's conversions give for NaN, in either format.
constexpr unsigned kNan16 = 0x7FFF;

inline float FromBfloat16(unsigned bits) { return AsFloat(bits << 16); }

inline unsigned ToBfloat16(float x) {
  const unsigned bits = AsBits(x);
  return x != x ? kNan16 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float FromFloat16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, magnitude = bits & 0x7FFF;
  if (magnitude >= 0x7C00) return AsFloat(sign | 0x7F800000 | magnitude << 13);
  if (magnitude < 0x0400) return AsFloat(sign | AsBits(magnitude * 0x1p-24f));
  return AsFloat(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

inline unsigned ToFloat16(float x) {
  const unsigned sign = AsBits(x) >> 16 & 0x8000, bits = AsBits(x) & 0x7FFFFFFF;
  const float magnitude = AsFloat(bits);
  if (x != x) return kNan16;
  if (magnitude >= 65520) return sign | 0x7C00;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of the subnormal float16s.
  if (magnitude < 0x1p-14f) return sign | (AsBits(magnitude + 0.5f) - AsBits(0.5f));
  return sign | (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
}

}  // namespace emulator
