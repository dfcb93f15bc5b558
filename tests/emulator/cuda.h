// What NVRTC gives a kernel without any include, for the host's compiler: CUDA's keywords, vector
// types and intrinsics.
#pragma once

#include <math.h>
#include <string.h>

#include "device.h"
#include "halves.h"

#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// An inline kernel costs no compile time unless EXPORT_KERNEL names it.
#define __global__ inline
// Blocks run one at a time, so they can all use the same static array.
#define __shared__ static

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
};

using int2 = Vector2<int>;
using uint2 = Vector2<unsigned>;
using float2 = Vector2<float>;
using int4 = Vector4<int>;
using uint4 = Vector4<unsigned>;
using float4 = Vector4<float>;

// Memory. Only one thread runs at a time, so every access is atomic.

template <typename T>
T __ldg(const T* from) {
  return *from;
}

template <typename T>
T __ldcs(const T* from) {
  return *from;
}

template <typename T>
void __stcs(T* to, T x) {
  *to = x;
}

template <typename T, typename Addend>
T atomicAdd(T* to, Addend x) {
  const T old = *to;
  *to += x;
  return old;
}

inline unsigned atomicOr(unsigned* to, unsigned x) {
  const unsigned old = *to;
  *to |= x;
  return old;
}

inline unsigned __cvta_generic_to_shared(const void* pointer) {
  return emulator::SharedAddress(pointer);
}

// Arithmetic. Like fmin and fmax, CUDA's min and max ignore a NaN.

template <typename X, typename Y>
constexpr auto min(X x, Y y) {
  const decltype(x + y) first = x, second = y;
  return first < second || second != second ? first : second;
}

template <typename X, typename Y>
constexpr auto max(X x, Y y) {
  const decltype(x + y) first = x, second = y;
  return first > second || second != second ? first : second;
}

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline float __fdividef(float x, float y) { return x / y; }
// The C library declares a __logf of its own, but does not export it.
#define __logf logf

inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return static_cast<unsigned __int128>(x) * y >> 64;
}

// The C library has no inverse of erf, so this bisects.
inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (double step = 4; step > 1e-17 && erf(x) != y; step /= 2) x += erf(x) < y ? step : -step;
  return x;
}

// Bits.

inline float __uint_as_float(unsigned x) { return emulator::AsFloat(x); }
inline float __int_as_float(int x) { return emulator::AsFloat(x); }
inline unsigned __float_as_uint(float x) { return emulator::AsBits(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return chosen;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << min(shift, 32) >> 32;
}

inline unsigned __vimax3_u16x2(unsigned x, unsigned y, unsigned z) {
  return max(max(x >> 16, y >> 16), z >> 16) << 16 | max(max(x & 0xFFFF, y & 0xFFFF), z & 0xFFFF);
}

// Barriers and warp collectives.

inline void __syncthreads() { emulator::SyncBlock(false); }
inline int __syncthreads_or(int vote) { return emulator::SyncBlock(vote); }
inline void __syncwarp() { emulator::SyncWarp(); }

namespace emulator {

inline void RequireWholeWarp(unsigned lanes) {
  if (lanes != ~0u) Fail("only collectives of a whole warp are emulated");
}

}  // namespace emulator

template <typename T>
T __shfl_sync(unsigned lanes, T x, int source, unsigned width = emulator::kLanes) {
  emulator::RequireWholeWarp(lanes);
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof(x));
  bits = emulator::Shuffle(bits, threadIdx.x % emulator::kLanes / width * width + source % width);
  memcpy(&x, &bits, sizeof(x));
  return x;
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T x, int flipped) {
  return __shfl_sync(lanes, x, threadIdx.x ^ flipped);
}

template <typename T>
T __shfl_up_sync(unsigned lanes, T x, unsigned distance) {
  const unsigned lane = threadIdx.x % emulator::kLanes;
  return __shfl_sync(lanes, x, lane >= distance ? lane - distance : lane);
}

inline int __reduce_max_sync(unsigned lanes, int x) {
  emulator::RequireWholeWarp(lanes);
  return emulator::WarpMax(x);
}

inline unsigned __reduce_or_sync(unsigned lanes, unsigned x) {
  for (int i = 1; i < emulator::kLanes; i *= 2) x |= __shfl_xor_sync(lanes, x, i);
  return x;
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  return __reduce_or_sync(lanes, unsigned{vote} << threadIdx.x % emulator::kLanes);
}

inline int __reduce_min_sync(unsigned lanes, int x) { return ~__reduce_max_sync(lanes, ~x); }
inline bool __any_sync(unsigned lanes, bool vote) { return __reduce_max_sync(lanes, vote); }
inline bool __all_sync(unsigned lanes, bool vote) { return !__any_sync(lanes, !vote); }

// The linker's bounds of a library's uninitialised statics, which are all __shared__ arrays.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulator {

template <auto kKernel, typename Arguments>
constexpr Kernel Describe(void (*)(Arguments)) {
  return {[](const void* arguments) { kKernel(*static_cast<const Arguments*>(arguments)); },
          sizeof(Arguments), alignof(Arguments), __bss_start, _end};
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                  \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel emulated_##name = \
      emulator::Describe<name>(name)
