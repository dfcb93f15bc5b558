// The online softmax of a thread's two rows. The four lanes of a quad share each row.
#pragma once

#include "common/parking.cuh"
#include "epilogue/remainder.cuh"

// One fused multiply-add scales and shifts a score. But the shift is rounded, and from here on that
// would show in the weights, until at last they overflow.
DEVICE bool is_coarse(float shift) { return fabsf(shift) > 384; }

// Both passes round a coarse row's logits alike, so that its peak cancels exactly.
DEVICE float above(float score, float unit, float shift) { return __fmul_rn(score, unit) - shift; }

// A peak that is finite, so that a row whose keys are all hidden so far gives no NaN.
constexpr float kLowest = -3.4028234e38f;
constexpr float kSmallest = 1.17549435e-38f;

// With at most eight rows, as in decoding, a thread's second row gets no weights and costs nothing.
constexpr int kLiveHalves = Spec::kHasFewRows ? 1 : 2;

// The largest weight of a row is two to this power.
constexpr int kMaxExponent = kLifts ? 15 : 0;

// Under the sum of P as it was rounded, a mean that the values share comes out exact. Derivatives
// need that, unless P has two parts.
constexpr bool kSumsRounded = kKeepsRemainder && !kSplitsP;
// The logsumexp comes from that sum too, unless the caller reads it.
constexpr bool kSumsExact = !(kSumsRounded && Spec::kRoundsLse);

// A thread's part of the sums of its two rows.
struct ProbSums {
  // Kahan's summation, where the rounding of a long row's sum would show.
  static constexpr bool kIsCompensated = kParts == 2 || Spec::kHasLongRows;
  float totals[2] = {}, excesses[2] = {};

  DEVICE void scale(int half, float decay) { totals[half] *= decay, excesses[half] *= decay; }

  // `add_tile` adds to the two sums that it gets.
  template <typename AddTile>
  DEVICE void add(AddTile add_tile) {
    if constexpr (!kIsCompensated) return add_tile(totals);
    float of_tile[2] = {-excesses[0], -excesses[1]};
    add_tile(of_tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = __fadd_rn(totals[half], of_tile[half]);
      excesses[half] = __fsub_rn(total, totals[half]) - of_tile[half], totals[half] = total;
    }
  }
};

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
  DEVICE float4 progress() const { return {decay_[0], decay_[1], divisor(0), divisor(1)}; }

  DEVICE void follow(float4 x) {
    decay_[0] = x.x, decay_[1] = x.y;
    exact_ = rounded_ = {{x.z, x.w}};
  }

  // What the last tile multiplied the rows' earlier sums with.
  DEVICE float2 decay() const { return {decay_[0], decay_[1]}; }

  // Turns a tile's scores into weights, relative to each row's largest logit so far.
  template <int kCount>
  DEVICE void absorb(float (&scores)[kCount]) {
    float shift[2] = {}, factor[2] = {unit_[0] * kLog2E, unit_[1] * kLog2E};
#pragma unroll
    for (int half = 0; half < kLiveHalves; ++half) {
      float row_max = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
      for (int i = 2 * half + 4; i < kCount; i += 4) {
        row_max = fmaxf(row_max, fmaxf(scores[i], scores[i + 1]));
      }
      row_max = quad_max(row_max);
      // NaN counts as hidden too, or padding would change how the warp's other rows are rounded.
      const bool is_hidden = !(row_max > -infinity());
      row_max = fmaxf(row_max_[half], __fmul_rn(row_max, unit_[half]));
      decay_[half] = fast_exp2((row_max_[half] - row_max) * kLog2E);
      exact_.scale(half, decay_[half]), rounded_.scale(half, decay_[half]);
      row_max_[half] = row_max;
      shift[half] = is_hidden ? 0 : row_max;
    }
    if (__any_sync(kWholeWarp, is_coarse(fmaxf(fabsf(shift[0]), fabsf(shift[1]))))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = above(scores[i], unit_[half_of(i)], shift[half_of(i)]);
      shift[0] = shift[1] = 0, factor[0] = factor[1] = kLog2E;
    }
#pragma unroll
    for (float& x : shift) x = kLifts ? fmaf(x, kLog2E, -kMaxExponent) : x * kLog2E;
    exact_.add([&](float (&sums)[2]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float power = fmaf(scores[i], factor[half_of(i)], -shift[half_of(i)]);
        scores[i] = half_of(i) < kLiveHalves ? fast_exp2(power) : 0;
        sums[half_of(i)] += scores[i];
      }
    });
  }

  // Takes the last tile's weights once they are rounded, and before dropout.
  DEVICE void add_rounded(const u32 (&pairs)[kColumns / 4]) {
    if (kSumsRounded)
      rounded_.add([&](float (&sums)[2]) {
        kFollowerWarps > 0 ? add_rows(sums, pairs) : add_rows_by_mma(sums, pairs);
      });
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
    if (kSumsRounded) rounded_.totals[half] = quad_sum(rounded_.totals[half]);
    const float sum = kSumsExact ? quad_sum(exact_.totals[half]) : rounded_.totals[half];
    exact_.totals[half] = is_padding ? 0 : sum;
  }

  // These two add up to the logsumexp.
  DEVICE float offset(int half) const { return exact_.totals[half] == 0 ? 0 : row_max_[half]; }

  DEVICE float log_sum(int half) const {
    const float sum = exact_.totals[half] * (1.f / (1 << kMaxExponent));
    return kIsFloat32 ? logf(sum) : __logf(sum);
  }

  // A row without keys gives zeros, whatever the hidden values held.
  DEVICE RowFactors normalizers(float factor) const {
    return {{__fdividef(factor, divisor(0)), __fdividef(factor, divisor(1))},
            {exact_.totals[0] != 0, exact_.totals[1] != 0}};
  }

 private:
  DEVICE float divisor(int half) const { return (kSumsRounded ? rounded_ : exact_).totals[half]; }

  float unit_[2], row_max_[2] = {kLowest, kLowest}, decay_[2] = {1, 1};
  ProbSums exact_, rounded_;
};
