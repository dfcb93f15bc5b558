// The GEMMs whose left operand is P or dS, in 16 bits or in float32.
#pragma once
#include "small/tiles.cuh"

using Weights = Either<kHoldsFloat32, Thirds, LeftOperand>;

DEVICE void take(Thirds& weights, const float (&x)[kColumns / 2]) { weights = Thirds::of(x); }
DEVICE void take(LeftOperand& weights, const float (&x)[kColumns / 2]) { weights.round(x, {}); }

template <int kSize>
DEVICE void add_product(float (&sums)[kSize / 2], Thirds& weights, WarpTile<kSize>& tokens) {
  tokens.add_weighted(sums, weights);
}

template <int kSize>
DEVICE void add_product(float (&sums)[kSize / 2], LeftOperand& weights, WarpTile<kSize>& tokens) {
  weights.accumulate(sums, tokens);
}

template <int kSize>
DEVICE void transposed_product(float (&result)[kSize / 2], const Thirds& weights,
                               WarpTile<kSize>& tokens) {
#pragma unroll
  for (float& x : result) x = 0;
  tokens.add_weighted(result, weights.transpose());
}

template <int kSize>
DEVICE void transposed_product(float (&result)[kSize / 2], const LeftOperand& weights,
                               WarpTile<kSize>& tokens) {
  const u32* const x = weights.pairs;
  const u32 left[] = {transposed(x[0]), transposed(x[2]), transposed(x[1]), transposed(x[3])};
  mma(result, left, tokens.rows(0), false);
}
