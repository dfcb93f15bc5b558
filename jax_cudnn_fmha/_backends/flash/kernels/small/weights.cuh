// P or dS as the left operand of a GEMM, in one of three forms. Each can add its product with a
// tile of keys, and give its transpose times a tile of queries.
#pragma once
#include "small/tiles.cuh"

struct RoundedWeights : LeftOperand {
  DEVICE void take(const float (&x)[kColumns / 2]) { round(x, {}); }

  template <int kSize>
  DEVICE void add_product(float (&sums)[kSize / 2], WarpTile<kSize>& keys) {
    accumulate(sums, keys);
  }

  template <int kSize>
  DEVICE void transposed_product(float (&result)[kSize / 2], WarpTile<kSize>& queries) const {
    const u32 left[] = {transposed(pairs[0]), transposed(pairs[2]), transposed(pairs[1]),
                        transposed(pairs[3])};
    mma(result, left, queries.rows(0), false);
  }
};

struct Float32Weights {
  Thirds thirds;

  DEVICE void take(const float (&x)[kColumns / 2]) { thirds = Thirds::of(x); }

  template <int kSize>
  DEVICE void add_product(float (&sums)[kSize / 2], WarpTile<kSize>& keys) {
    keys.add_weighted(sums, thirds);
  }

  template <int kSize>
  DEVICE void transposed_product(float (&result)[kSize / 2], WarpTile<kSize>& queries) const {
#pragma unroll
    for (float& x : result) x = 0;
    queries.add_weighted(result, thirds.transpose());
  }
};

// With kIsVector, a key has one weight. Quad g takes those of the keys g and g + 8.
struct VectorWeights {
  float of_keys[2];

  DEVICE static int row() { return lane_row(0) % Spec::kTileHeads; }

  DEVICE void take(const float (&x)[kColumns / 2]) {
    const int source = 4 * row() + lane_row(0) / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float even = __shfl_sync(kWholeWarp, x[4 * half], source);
      const float odd = __shfl_sync(kWholeWarp, x[4 * half + 1], source);
      of_keys[half] = lane_row(0) % 2 ? odd : even;
    }
  }

  template <int kSize>
  DEVICE void add_product(float (&sums)[kSize / 2], WarpTile<kSize>& keys) {
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 4) {
      const float2 upper = keys.pair(lane_row(0), i), lower = keys.pair(lane_row(1), i);
      float2 sum = {of_keys[0] * upper.x + of_keys[1] * lower.x,
                    of_keys[0] * upper.y + of_keys[1] * lower.y};
#pragma unroll
      for (int lanes = 4 * Spec::kTileHeads; lanes < 32; lanes *= 2) {
        sum.x += __shfl_xor_sync(kWholeWarp, sum.x, lanes);
        sum.y += __shfl_xor_sync(kWholeWarp, sum.y, lanes);
      }
      sums[i] += sum.x, sums[i + 1] += sum.y;
    }
  }

  template <int kSize>
  DEVICE void transposed_product(float (&result)[kSize / 2], WarpTile<kSize>& queries) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 2) {
      const float2 pair = queries.pair(row(), i);
      result[i] = of_keys[half_of(i)] * pair.x, result[i + 1] = of_keys[half_of(i)] * pair.y;
    }
  }
};

using Weights =
    Either<kIsVector, VectorWeights, Either<kHoldsFloat32, Float32Weights, RoundedWeights>>;
