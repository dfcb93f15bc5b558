// The row sums of dS for `accurate_grad`, in a query-stationary launch.
//
// _backends/shared/row_sums.py says how XLA corrects dQ with them.
#pragma once

#include "ptx/fragments.cuh"

// If every slope is 1, the correction needs only the sum of dS as it was rounded.
constexpr int kRowSums = Spec::kAddsOnly ? 1 : 3;

struct RowSums {
  float rounded[2] = {}, exact[2] = {}, d_scores[2] = {}, slopes[2] = {};

  DEVICE void add(int i, float d_score, float d_logit, float prob_times_slope) {
    d_scores[half_of(i)] += d_score, exact[half_of(i)] += d_logit;
    slopes[half_of(i)] += prob_times_slope;
  }

  // `to` points at the warp's first row, and `rows` rows exist from there on.
  DEVICE void store(float* to, int rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float all[] = {quad_sum(kRowSums == 1 ? rounded[half] : d_scores[half]),
                           quad_sum(rounded[half] - exact[half]), quad_sum(slopes[half])};
      if (lane_column() != 0 || lane_row(half) >= rows) continue;
#pragma unroll
      for (int i = 0; i < kRowSums; ++i) to[lane_row(half) * kRowSums + i] = all[i];
    }
  }
};
