// The first step from QK to a logit: the scale, or the soft cap.
//
// Spec::ScoreHook names one of these structs, whose members are part of the kernel's arguments. A
// linear hook has a slope of 1 throughout, which saves the backward pass registers.
#pragma once

#include "ptx/basics.cuh"

struct Score {
  // Times the hook's `unit`, this is the logit. The softmax folds that factor into its own.
  float value;
  // The logit's derivative by the scaled QK.
  float slope;
};

struct Scaled {
  static constexpr bool kIsLinear = true;
  float unit;

  DEVICE Score operator()(float qk) const { return {qk, 1}; }
};

// cap * tanh(scale * qk / cap), where `unit` is the cap. The fast tanh is right to 11 bits.
template <bool kIsFast>
struct Capped {
  static constexpr bool kIsLinear = false;
  float unit, scale_over_cap;

  DEVICE Score operator()(float qk) const {
    const float value = kIsFast ? fast_tanh(qk * scale_over_cap) : tanhf(qk * scale_over_cap);
    return {value, 1 - value * value};
  }
};

using SoftCapped = Capped<true>;
using FinelyCapped = Capped<false>;
