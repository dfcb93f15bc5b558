// The online softmax of a thread's two rows. The four lanes of a quad share each row.
#pragma once

#include "results.cuh"

// One fused multiply-add scales and shifts a score. But the shift is rounded, and from here on that
// would show in the weights, until at last they overflow.
DEVICE bool is_coarse(float shift) { return fabsf(shift) > 384; }

// Both passes round a coarse row's logits alike, so that its peak cancels exactly.
DEVICE float above(float score, float unit, float shift) { return __fmul_rn(score, unit) - shift; }

// A peak that is finite, so that a row whose keys are all hidden so far gives no NaN.
constexpr float kLowest = -3.4028234e38f;
constexpr float kSmallest = 1.17549435e-38f;

// With at most eight rows, as in decoding, a thread's second row gets no weights and costs nothing.
constexpr int kLiveHalves = Variant::kHasFewRows ? 1 : 2;

class OnlineSoftmax {
 public:
  // A score times `unit` is a logit.
  DEVICE explicit OnlineSoftmax(float unit) : unit_{unit, unit} {}

  // Before the first tile. A unit of 0 would turn hidden scores into NaN.
  template <typename Queries>
  DEVICE void scale_units(float of_keys, const Queries& queries) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unit_[half] *= of_keys * queries.unit(half);
      if (unit_[half] < kSmallest) unit_[half] = kSmallest;
    }
  }

  // What a warp needs that has other columns of the same rows' output.
  DEVICE float4 progress() const { return {decay_[0], decay_[1], sum_[0], sum_[1]}; }
  DEVICE void follow(float4 x) { decay_[0] = x.x, decay_[1] = x.y, sum_[0] = x.z, sum_[1] = x.w; }

  // Turns a tile's scores into weights, relative to each row's largest logit so far.
  template <int kCount>
  DEVICE void absorb(float (&scores)[kCount]) {
    float shift[2] = {}, factor[2] = {unit_[0] * kLog2E, unit_[1] * kLog2E};
#pragma unroll
    for (int half = 0; half < kLiveHalves; ++half) {
      float peak = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
      for (int i = 2 * half + 4; i < kCount; i += 4) {
        peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
      }
      peak = quad_max(peak);
      const bool is_hidden = peak == -infinity();
      peak = fmaxf(peak_[half], __fmul_rn(peak, unit_[half]));
      decay_[half] = fast_exp2((peak_[half] - peak) * kLog2E);
      sum_[half] *= decay_[half], excess_[half] *= decay_[half];
      peak_[half] = peak;
      shift[half] = is_hidden ? 0 : peak;
    }
    if (__any_sync(kWholeWarp, is_coarse(fmaxf(fabsf(shift[0]), fabsf(shift[1]))))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = above(scores[i], unit_[half_of(i)], shift[half_of(i)]);
      shift[0] = shift[1] = 0, factor[0] = factor[1] = kLog2E;
    }
    shift[0] *= kLog2E, shift[1] *= kLog2E;
    float of_tile[2] = {-excess_[0], -excess_[1]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float power = fmaf(scores[i], factor[half_of(i)], -shift[half_of(i)]);
      scores[i] = half_of(i) < kLiveHalves ? fast_exp2(power) : 0;
      (kParts == 2 ? of_tile : sum_)[half_of(i)] += scores[i];
    }
    // Kahan's summation, since the rounding of a long row's sum would show in float32.
#pragma unroll
    for (int half = 0; half < 2 * (kParts == 2); ++half) {
      const float sum = __fadd_rn(sum_[half], of_tile[half]);
      excess_[half] = __fsub_rn(sum, sum_[half]) - of_tile[half], sum_[half] = sum;
    }
  }

  // Brings what was summed before the last tile to the new peaks, which soon stop moving.
  template <int kCount>
  DEVICE void rescale(float (&out)[kCount]) const {
    if (!__any_sync(kWholeWarp, decay_[0] != 1 || decay_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (half_of(i) < kLiveHalves) out[i] *= decay_[half_of(i)];
    }
  }

  // After the last tile, and before the next three.
  DEVICE void finish(int half, bool is_padding) {
    sum_[half] = quad_sum(sum_[half]);
    if (is_padding) sum_[half] = 0;
  }

  // These two add up to the logsumexp.
  DEVICE float offset(int half) const { return sum_[half] == 0 ? 0 : peak_[half]; }
  DEVICE float log_sum(int half) const { return kIsSplit ? logf(sum_[half]) : __logf(sum_[half]); }

  // A row without keys gives zeros, whatever the hidden values held.
  DEVICE RowFactors normalizers(float factor) const {
    return {{__fdividef(factor, sum_[0]), __fdividef(factor, sum_[1])},
            {sum_[0] != 0, sum_[1] != 0}};
  }

 private:
  float unit_[2], peak_[2] = {kLowest, kLowest}, sum_[2] = {}, excess_[2] = {}, decay_[2] = {1, 1};
};
