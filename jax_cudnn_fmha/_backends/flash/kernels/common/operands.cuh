// The operands of a warpgroup's GEMMs: StationaryRows for QK, and LeftOperand for PV and the like.
//
// wgmma cannot transpose TF32, so float32 uses the 16-bit layouts too. A float32 is a power of two
// times the sum of one or two float16 parts, which common/split_float32.cuh makes. With two parts,
// a GEMM takes three times the MMAs: the product of the second parts is too small to matter.
#pragma once
#include "ptx/floats.cuh"
#include "scheduler/schedule.cuh"

constexpr int kParts = Spec::kParts;
constexpr bool kIsFloat32 = kParts > 0;
// Whether the forward pass runs a second PV GEMM on the rounding error of P.
constexpr bool kSplitsP = Spec::kSplitsP;
// Whether P is lifted: multiplied by a power of two. Otherwise the P and dS of a long row would lie
// below float16's normal range.
constexpr bool kLifts = Spec::kLifts;

// kCount tokens of one head in shared memory, with float32's parts side by side.
template <int kCount, int kSize, bool kInterleaves = false>
using TokenTile = Tile<kCount, (kParts == 2 ? 2 : 1) * kSize, kInterleaves>;

// The power of two of each float32 token, as bfloat16 [batch, heads, length]. The buffer has a
// tail, so that a whole tile can always be read.
struct TokenScales {
  const unsigned short* data;
  int heads, length;
  int group;  // The query heads for each head of this array.

  DEVICE const unsigned short* at(int batch_index, int query_head, int token) const {
    return data + (u32(batch_index * heads + u32(query_head) / group) * length + token);
  }
};

struct AllScales {
  TokenScales query, key, value, d_out;
};

// The float32 scales of a thread's rows and columns in one tile of scores. `corner` has the
// stationary tile's first row and the query head.
class Scales {
 public:
  Scales() = default;  // 16-bit tokens have no scales.

  DEVICE Scales(const TokenScales& of_queries, const TokenScales& of_keys, const Schedule& s,
                Corner corner, int warp, Step step) {
    if constexpr (kIsFloat32) {
      const int row = corner.token + warp * kWarpRows + lane_row(0);
      const int column = step.column + lane_column();
      const auto* const queries =
          of_queries.at(corner.batch, corner.head, kIsKeyStationary ? column : row);
      const auto* const keys =
          of_keys.at(key_copy(s, corner.batch), corner.head, kIsKeyStationary ? row : column);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rows_[half] = widen(bfloat16(__ldg((kIsKeyStationary ? keys : queries) + 8 * half)));
      }
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        columns_[i] =
            __ldg(reinterpret_cast<const u32*>(kIsKeyStationary ? queries : keys) + 4 * i);
      }
    }
  }

  DEVICE float of_column(int i) const {
    const float2 pair = unpack(columns_[i / 4], bfloat16{});
    return i % 2 ? pair.y : pair.x;
  }

  // Multiplies each entry of a GEMM's result by the scales of its row and its column.
  DEVICE void apply(float (&gemm)[kColumns / 2]) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2 * kIsFloat32; ++i) gemm[i] *= rows_[half_of(i)] * of_column(i);
  }

 private:
  float rows_[2];
  u32 columns_[kColumns / 8];
};

// A warpgroup's rows of the stationary tile, as the left operand of one GEMM in each step. Shared
// memory's bandwidth bounds those GEMMs, so spare registers hold the first 16 * kHeld columns.
template <int kSize, int kHeld>
class StationaryRows {
 public:
  static constexpr bool kIsAllHeld = 16 * kHeld == kSize && kParts < 2;

  DEVICE StationaryRows(const TokenTile<kRows, kSize>& tile, int warp) : tile_(tile), warp_(warp) {}

  DEVICE void hold() {
    if constexpr (kHeld > 0) tile_.strip(warp_ * kWarpRows).read(held_), pin(held_);
  }

  // Call after the last GEMM. Before CUDA 13.3, ptxas takes registers that only one wgmma reads for
  // dead after it, even in a loop, and gives them to the next wgmma of that shape. So ptxas must
  // see another use, behind a condition that is false at run time.
  DEVICE void let_go(bool never) const {
    if (never) tile_.strip(0).template write<16 * kHeld>(held_);
  }

  // Starts result = rows streamed^T, or with `add`, +=. Tensor cores truncate their sums, so
  // float32's small terms come first, in an order that is the same whichever side is stationary.
  template <typename Tokens>
  DEVICE void start_gemm(float (&result)[kColumns / 2], const Tokens& streamed,
                         bool add = false) const {
    if constexpr (kParts == 2) {
      start_mmas<kIsKeyStationary, !kIsKeyStationary>(result, streamed, add);
      start_mmas<!kIsKeyStationary, kIsKeyStationary>(result, streamed, true);
    }
    start_mmas<0, 0>(result, streamed, add || kParts == 2);
    mma_commit();
  }

 protected:
  template <int kStationaryPart, int kStreamedPart, typename Tokens>
  DEVICE void start_mmas(float (&result)[kColumns / 2], const Tokens& streamed, bool add) const {
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      const int left = k + kStationaryPart * kSize / 16;
      const auto right = streamed.columns(k + kStreamedPart * kSize / 16);
      if (left < kHeld) {
        mma(result, held_ + 4 * left, right, add || k > 0);
      } else {
        mma(result, tile_.columns(left, warp_ / 4 * kWarpgroupRows), right, add || k > 0);
      }
    }
  }

  const TokenTile<kRows, kSize>& tile_;
  const int warp_;
  u32 held_[kHeld > 0 ? 4 * kHeld : 1];
};

// Adds a thread's entries of a rounded left operand to the sums of its two rows.
DEVICE void add_rows(float (&sums)[2], const u32 (&pairs)[kColumns / 4]) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 pair = unpack(pairs[i], Spec::Element{});
    sums[i % 2] += pair.x + pair.y;
  }
}

// As add_rows, by an MMA that gives each lane of a quad a quarter of the row's sum. That is faster
// where it can wait for the warpgroup's own GEMMs, and much slower anywhere else.
DEVICE void add_rows_by_mma(float (&sums)[2], const u32 (&pairs)[kColumns / 4]) {
  const u32 quarters = pack(0.25f, 0.25f);
  float even[4] = {}, odd[4] = {};
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k) {
    const u32* const x = pairs + 4 * k;
    warp_mma(k % 2 ? odd : even, {x[0], x[2]}, {x[1], x[3]}, {quarters, quarters});
  }
  sums[0] += even[0] + odd[0], sums[1] += even[2] + odd[2];
}

// A tile of P or dS in registers, as the left operand of a GEMM with streamed tokens.
struct LeftOperand {
  u32 pairs[kColumns / 4], second_parts[kColumns / 4];
  float units[2];

  // Rounds `x` to 16 bits. In float32, the streamed tokens are the columns of `scales`. Each row of
  // each tile then gets its own scale, so that no length and no derivative leaves float16's range.
  DEVICE void round(const float (&x)[kColumns / 2], const Scales& scales) {
    if constexpr (!kIsFloat32) {
      pack(pairs, x);
#pragma unroll
      for (int i = 0; i < kColumns / 4 * kSplitsP; ++i) {
        const float2 rounded = unpack(pairs[i], Spec::Element{});
        second_parts[i] = pack(x[2 * i] - rounded.x, x[2 * i + 1] - rounded.y);
      }
      return;
    }
    float scaled[kColumns / 2], amaxes[2] = {}, inverses[2];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      scaled[i] = x[i] * scales.of_column(i);
      amaxes[half_of(i)] = fmaxf(amaxes[half_of(i)], fabsf(scaled[i]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scale scale(quad_max(amaxes[half]));
      units[half] = scale.unit, inverses[half] = scale.inverse;
    }
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const uint2 parts =
          in_two_parts(scaled[2 * i] * inverses[i % 2], scaled[2 * i + 1] * inverses[i % 2]);
      pairs[i] = parts.x, second_parts[i] = parts.y;
    }
  }

  DEVICE void pin_registers() {
    pin(pairs);
    if (kParts == 2 || kSplitsP) pin(second_parts);
  }

  // Starts sum += this tile. In float32 it also waits, and adds outside the tensor cores, whose
  // truncation error would grow with the length.
  template <int kCount, typename Tokens>
  DEVICE void accumulate(float (&sum)[kCount], const Tokens& tile) {
    if constexpr (!kIsFloat32) {
      if (kSplitsP) start_mmas(sum, second_parts, tile, 0, true);
      start_mmas(sum, pairs, tile, 0, true);
    } else {
      constexpr int kSize = 2 * kCount, kWidth = kSize % kPanelColumns == 0 ? kPanelColumns : 32;
#pragma unroll
      for (int first = 0; first < kSize; first += kWidth) {
        float part[kWidth / 2];
        mma_fence();
        if constexpr (kParts == 2) {
          start_mmas(part, second_parts, tile, first, false);
          start_mmas(part, pairs, tile, kSize + first, true);
        }
        start_mmas(part, pairs, tile, first, kParts == 2);
        mma_commit();
        mma_wait<0>();
        pin(part);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) sum[first / 2 + i] += part[i] * units[half_of(i)];
      }
    }
  }

 private:
  template <int kCount, typename Tokens>
  DEVICE static void start_mmas(float (&sum)[kCount], const u32* left, const Tokens& tile,
                                int column, bool add) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k)
      mma(sum, left + 4 * k, tile.rows(k, column), add || k > 0);
  }
};
