// Wrappers of PTX instructions that only Hopper's kernels use. Those for mbarriers, TMA and WGMMA
// are in ptx/barrier.cuh, ptx/tma.cuh and ptx/wgmma.cuh.
#pragma once

#include "ptx/types.cuh"

// Elects one lane of a converged warp, always the same. Unlike a test of the lane's index, this
// tells the compiler that the lane runs alone.
DEVICE bool is_leader() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.s32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The inverse of `load_matrices`: four 8 x 8 matrices from a warp's registers to shared memory.
DEVICE void store_matrices(u32 row_address, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// As `start_copy`, for the first 0, 2 or 4 bytes of a word. The others become zeros.
DEVICE void start_word_copy(u32 to, const u32* from, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// As `start_copy`, for 8 bytes.
DEVICE void start_half_copy(u32 to, const void* from, bool is_wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
               :
               : "r"(to), "l"(from), "r"(is_wanted ? 8 : 0)
               : "memory");
}

// As `add_atomically`, for four floats.
DEVICE void add_atomically(float4* to, float4 x) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
}

// Converts four e4m3s to two pairs of float16s.
DEVICE uint2 from_e4m3(u32 four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// Rounds four floats to e4m3, with saturation, into one register.
DEVICE u32 in_e4m3(float2 first, float2 second) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(first.x), "f"(first.y), "f"(second.x), "f"(second.y));
  return four;
}

// Waits for all threads of the cluster's blocks, and makes their writes visible.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same without the fence, which is slow.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of the cluster's block with that rank.
template <typename T>
DEVICE const T* in_cluster(const T* own, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// The producer warpgroup only loads, so it hands most of its registers to the consumers.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}
