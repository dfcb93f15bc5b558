// What generated code calls: the scalar operations of `lax`, with XLA's results where C++ has none.
//
// The tests also compile this for the host, so it holds no PTX. The includer defines DEVICE, and
// what this and common/special.cuh use of ptx/basics.cuh.
#pragma once

// In place of DEVICE, for a modifier that is too long to be copied for each of a thread's scores.
#define OUTLINED __attribute__((noinline))

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct Position {
  int batch, head, query, key;
};

// An array that XLA has computed ahead, with entries for each batch entry and head.
struct Term {
  const void* data;
  int batch_stride, head_stride;

  template <typename T>
  DEVICE const T* of(Position at) const {
    return static_cast<const T*>(data) + i64{at.batch} * batch_stride + i64{at.head} * head_stride;
  }
};

template <typename T>
DEVICE T load(const T* from) {
  return __ldg(from);
}

DEVICE bool load(const bool* from) { return __ldg(reinterpret_cast<const u8*>(from)); }

template <typename To, typename From>
DEVICE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof(x));
  return result;
}

template <typename T>
constexpr u32 kBitsOf = 8 * sizeof(T);

template <typename T>
constexpr bool kIsSigned = T(-1) < T(0);

// The same bits as an unsigned number, in which arithmetic wraps around.
template <typename T>
DEVICE auto wrapping(T x) {
  if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x) & ~0u >> (32 - kBitsOf<T>);
  }
}

// Whether two tokens' entries in a term have the same bits. Equal floats may differ in zero's sign.
template <int kEntries, typename T>
DEVICE bool same_bits(const T* term, int token, int other) {
  bool same = true;
  for (int i = 0; i < kEntries; ++i) {
    const T x = load(term + token * kEntries + i), y = load(term + other * kEntries + i);
    same &= x == y && signbit(float(x)) == signbit(float(y));
  }
  return same;
}

// ptxas drops a negation when it fuses integer minima or maxima: max(max(-x, y), z) comes out as
// max(max(x, y), z). So the compiler must not see that a choice among integers is one of those.
template <typename T>
DEVICE T choose(bool condition, T x, T y) {
  if constexpr (T(0.5) == T(0)) {
    return T(opaque_select(condition, wrapping(x), wrapping(y)));
  } else {
    return condition ? x : y;
  }
}

// As in XLA, a maximum or a minimum with NaN is NaN.
template <typename T>
DEVICE T maximum(T x, T y) {
  return choose(x > y || x != x, x, y);
}

template <typename T>
DEVICE T minimum(T x, T y) {
  return choose(x < y || x != x, x, y);
}

template <typename T>
DEVICE T sign(T x) {
  return x > T(0) ? T(1) : x < T(0) ? T(-1) : x;
}

template <typename T>
DEVICE T quotient(T x, T y) {
  return y == 0 ? T(-1) : kIsSigned<T> && y == T(-1) ? T(0 - wrapping(x)) : T(x / y);
}

template <typename T>
DEVICE T remainder_of(T x, T y) {
  return y == 0 ? x : kIsSigned<T> && y == T(-1) ? T(0) : T(x % y);
}

template <typename T>
DEVICE T shift_left(T x, T by) {
  return wrapping(by) < kBitsOf<T> ? T(wrapping(x) << by) : T(0);
}

template <typename T>
DEVICE T shift_right_logical(T x, T by) {
  return wrapping(by) < kBitsOf<T> ? T(wrapping(x) >> by) : T(0);
}

template <typename T>
DEVICE T shift_right_arithmetic(T x, T by) {
  return wrapping(x) >> (kBitsOf<T> - 1) ? T(~shift_right_logical(T(~x), by))
                                         : shift_right_logical(x, by);
}

template <typename T>
DEVICE T population_count(T x) {
  return __popcll(wrapping(x));
}

template <typename T>
DEVICE T clz(T x) {
  return __clzll(wrapping(x)) - (64 - kBitsOf<T>);
}

// Sums and products that are never fused into an FMA, so that all kernels get the same logits.
DEVICE float sum_of(float x, float y) { return __fadd_rn(x, y); }
DEVICE double sum_of(double x, double y) { return __dadd_rn(x, y); }
DEVICE float product(float x, float y) { return __fmul_rn(x, y); }
DEVICE double product(double x, double y) { return __dmul_rn(x, y); }

template <typename T>
DEVICE T product(T x, T y) {
  return T(wrapping(x) * wrapping(y));
}

template <typename T>
DEVICE T mulhi(T x, T y) {
  if constexpr (sizeof(T) < 8) {
    return T(u64(x) * u64(y) >> kBitsOf<T>);
  } else {
    return T(__umul64hi(x, y) - (x < 0 ? u64(y) : 0) - (y < 0 ? u64(x) : 0));
  }
}

template <int kExponent, typename T>
DEVICE T power(T x) {
  if constexpr (kExponent < 0) {
    return 1 / power<-kExponent>(x);
  } else if constexpr (kExponent == 0) {
    return 1;
  } else {
    const T rest = power<kExponent / 2>(product(x, x));
    return kExponent % 2 ? product(x, rest) : rest;
  }
}

// Converts a float to an integer type, clamped to its range. NaN becomes 0.
template <typename T, typename Float>
DEVICE T saturated(Float x) {
  constexpr T kMost = T(~u64{0} >> (64 - kBitsOf<T> + kIsSigned<T>)), kLeast = T(~kMost);
  return x != x ? T(0) : x >= Float(kMost) ? kMost : x <= Float(kLeast) ? kLeast : T(x);
}

template <typename T>
DEVICE bool is_within(T index, int last) {
  return index >= T(0) && wrapping(index) <= u32(last);
}

template <typename T>
DEVICE int clamped(T index, int last) {
  return choose(is_within(index, last), int(index), index < T(0) ? 0 : last);
}
