// Parking keeps an accumulator small over a very long sum.
//
// Tensor cores truncate at the accumulator's last place, so a sum over n tokens loses about n /
// 10^8 of itself. Every kParkSteps steps, a thread therefore adds its accumulator to a copy in
// local memory, and starts again from zero.
#pragma once

#include "ptx/fragments.cuh"

constexpr int kParkSteps = Spec::kParkTokens / Spec::kColumns;
constexpr bool kParks = kParkSteps > 0;

// The copy in local memory. Declare it as a variable of its own: as a member, it would take its
// whole struct there.
template <int kCount>
struct ParkedSums {
  float4 fours[kParks ? kCount / 4 : 1];

  // blockIdx.y is always 0. Not knowing that, the compiler keeps the array out of registers.
  DEVICE float4& four(int i) { return fours[i / 4 + blockIdx.y]; }
};

class Parking {
 public:
  // Notes by how much a step rescaled the accumulator's rows, which the parked copy still lacks.
  DEVICE void decay(float2 factors) { decay_[0] *= factors.x, decay_[1] *= factors.y; }

  // Moves the accumulator into the parked copy. No GEMM may be in flight.
  template <int kCount>
  DEVICE void park(float (&sums)[kCount], ParkedSums<kCount>& parked) {
    finish(sums, parked);
#pragma unroll
    for (int i = 0; i < kCount * kParks; i += 4) {
      parked.four(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0;
    }
    decay_[0] = decay_[1] = 1, has_parked_ = true, steps_ = 0;
  }

  template <int kCount>
  DEVICE void step(float (&sums)[kCount], ParkedSums<kCount>& parked, float2 factors = {1, 1}) {
    decay(factors);
    if (kParks && ++steps_ == kParkSteps) park(sums, parked);
  }

  // Adds the parked copy back to the accumulator.
  template <int kCount>
  DEVICE void finish(float (&sums)[kCount], ParkedSums<kCount>& parked) const {
    if (!has_parked_) return;
#pragma unroll
    for (int i = 0; i < kCount * kParks; i += 4) {
      const float4 x = parked.four(i);
      sums[i] += x.x * decay_[0], sums[i + 1] += x.y * decay_[0];
      sums[i + 2] += x.z * decay_[1], sums[i + 3] += x.w * decay_[1];
    }
  }

 private:
  int steps_ = 0;
  bool has_parked_ = false;
  float decay_[2] = {1, 1};
};
