// The online softmax of a thread's two rows. The four lanes of a quad share each row.
#pragma once

#include "ptx/wgmma.cuh"

class OnlineSoftmax {
 public:
  // A score times `unit` is a logit.
  DEVICE explicit OnlineSoftmax(float unit) : unit_(unit), unit_log2_(unit * kLog2E) {}

  // Turns a tile's scores into weights, relative to each row's largest score so far.
  template <int kCount>
  DEVICE void absorb(float (&scores)[kCount]) {
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = peak_[half];
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
      decay_[half] = fast_exp2((peak_[half] - peak) * unit_log2_);
      sum_[half] *= decay_[half];
      peak_[half] = peak;
      shift[half] = peak * unit_log2_;
    }
    if (__any_sync(kWholeWarp, is_coarse(fmaxf(fabsf(shift[0]), fabsf(shift[1]))))) {
      subtract_coarse_peaks(scores, shift);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(scores[i] * unit_log2_ - shift[half_of(i)]);
      sum_[half_of(i)] += scores[i];
    }
  }

  // Brings what was summed before the last tile to the new peaks, which soon stop moving.
  template <int kCount>
  DEVICE void rescale(float (&out)[kCount]) const {
    if (!__any_sync(kWholeWarp, decay_[0] != 1 || decay_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= decay_[half_of(i)];
  }

  // After the last tile, and before the next two.
  DEVICE void finish() {
#pragma unroll
    for (float& sum : sum_) {
      sum += __shfl_xor_sync(kWholeWarp, sum, 1);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    }
  }

  DEVICE float logsumexp(int half) const { return fmaf(peak_[half], unit_, __logf(sum_[half])); }

  // A row without keys gives zeros, whatever the hidden values held.
  template <int kCount>
  DEVICE void normalize(u32 (&pairs)[kCount], const float (&out)[2 * kCount]) const {
    const float factor[] = {__fdividef(1, sum_[0]), __fdividef(1, sum_[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 pair = pack(out[2 * i] * factor[i % 2], out[2 * i + 1] * factor[i % 2]);
      pairs[i] = sum_[i % 2] == 0 ? 0 : pair;
    }
  }

 private:
  // One fused multiply-add scales and shifts a score. But the shift is rounded, and from here on
  // that would show in the weights, until at last they overflow.
  DEVICE static bool is_coarse(float shift) { return fabsf(shift) > 512; }

  template <int kCount>
  DEVICE void subtract_coarse_peaks(float (&scores)[kCount], float (&shift)[2]) const {
    float peak[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_coarse(shift[half])) peak[half] = peak_[half], shift[half] = 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] -= peak[half_of(i)];
  }

  // Finite, so that a row whose keys are all hidden so far gives no NaN.
  static constexpr float kLowest = -3.4028234e38f;

  const float unit_, unit_log2_;
  float peak_[2] = {kLowest, kLowest}, sum_[2] = {}, decay_[2];
};
