// Small helpers on top of the instructions: lanes, warps and reductions.
#pragma once

#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"

constexpr u32 kWholeWarp = ~0u;
constexpr float kLog2E = 1.4426950408889634f;

DEVICE float infinity() { return __uint_as_float(0x7F800000); }

__host__ __device__ constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }

template <bool kFirst, typename First, typename Second>
struct Choice {
  using Type = First;
};

template <typename First, typename Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, typename First, typename Second>
using Either = typename Choice<kFirst, First, Second>::Type;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that branches on the result are uniform.
DEVICE int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / 32, 0); }

// Reductions over a quad: the four lanes that share a row of an accumulator.
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

// The 32-bit address by which PTX instructions name a place in shared memory.
DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

DEVICE u64 opaque_select(bool condition, u64 x, u64 y) {
  return u64{opaque_select(condition, u32(x >> 32), u32(y >> 32))} << 32 |
         opaque_select(condition, u32(x), u32(y));
}
