// Types and scalar instructions. NVRTC runs without a toolkit, so no header of CUDA's is included.
// The variant defines FMHA_ELEMENT as PTX's name of the 16-bit type.
#pragma once

// The portable family runs only the instructions that Ampere has.
#ifdef FMHA_PORTABLE
constexpr bool kIsPortable = true;
#else
constexpr bool kIsPortable = false;
#endif

#define DEVICE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;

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

// True in one lane of a whole warp, always the same. The compiler then knows that it runs alone.
DEVICE bool is_leader() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.s32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Over the four lanes that share a row of an accumulator.
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// These three are within two units in the last place, and have no branch.
DEVICE float fast_quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The compiler then takes no sum apart that went into x.
DEVICE long long opaque(long long x) {
  asm("" : "+l"(x));
  return x;
}

// See `choose` in common/scalar.cuh.
DEVICE u32 opaque_select(bool condition, u32 x, u32 y) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.b32 %0, %0, %1, p; }"
      : "+r"(x)
      : "r"(y), "r"(u32{condition}));
  return x;
}

DEVICE u64 opaque_select(bool condition, u64 x, u64 y) {
  return u64{opaque_select(condition, u32(x >> 32), u32(y >> 32))} << 32 |
         opaque_select(condition, u32(x), u32(y));
}

// Rounds two neighbouring elements into one register.
DEVICE u32 pack(float first, float second) {
  u32 pair;
  asm("cvt.rn." FMHA_ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Four 8 x 8 matrices between shared memory and a warp's registers. Each lane names one row.
DEVICE void load_matrices(u32 row_address, u32* x) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_address)
               : "memory");
}

DEVICE void load_transposed_matrices(u32 row_address, u32* x) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_address)
               : "memory");
}

DEVICE void store_matrices(u32 row_address, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

DEVICE void store_shared(u32 address, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

DEVICE void store_shared_word(u32 address, u32 x) {
  asm volatile("st.shared.b32 [%0], %1;" : : "r"(address), "r"(x) : "memory");
}

DEVICE uint2 load_shared(u32 address) {
  uint2 x;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(address) : "memory");
  return x;
}

// One thread's 16 bytes, past its registers. If they are not wanted, it reads nothing and gives 0.
DEVICE void start_copy(u32 to, const void* from, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(is_wanted ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kStillRunning) : "memory");
}

// For a word through which blocks tell each other that their writes are done.
DEVICE u32 load_acquire(const u32* from) {
  u32 x;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

DEVICE void store_release(u32* to, u32 x) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(to), "r"(x) : "memory");
}

// A warpgroup that only loads hands its registers to those that compute.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}
