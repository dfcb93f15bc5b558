// The types and macros of every kernel. NVRTC runs without a CUDA toolkit and its headers.
#pragma once

// The portable kernels, in sm80/, use only the instructions that Ampere has.
#ifdef FMHA_PORTABLE
constexpr bool kIsPortable = true;
#else
constexpr bool kIsPortable = false;
#endif

#define DEVICE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;

// The dtypes of arrays, under NumPy's names. The narrow floats are only bits.
using float32 = float;
using float64 = double;
enum class bfloat16 : unsigned short {};
enum class float16 : unsigned short {};
enum class float8_e4m3fn : unsigned char {};
enum class float8_e5m2 : unsigned char {};
using int8 = signed char;
