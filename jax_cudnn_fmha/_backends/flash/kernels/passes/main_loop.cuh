// Selects the main loop of the forward and decode kernels. Each of the three defines QueryTile,
// Rings, Slots, kOutColumns and Attention.
#pragma once
#if defined(FMHA_PORTABLE)
#include "sm80/attention.cuh"
#elif defined(FMHA_WIDE)
#include "sm90/wide_attention.cuh"
#else
#include "sm90/attention.cuh"
#endif
