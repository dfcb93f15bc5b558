// The gradients of a score_mod's terms, of a bias that is the same for all queries, and of a scale.
//
// A key-stationary block adds dS times each partial derivative to float32 sums in global memory,
// after each step. A warp first adds up what goes to one address. Only one thread adds to a key's
// sum, so that sum has a fixed order.
#pragma once
#include "score/scores.cuh"

// The score_mod's sums come first, then that of the bias, then that of the scale.
constexpr int kSums = kPartials + Spec::kSumsBias + Spec::kSumsScale;

class TermSums {
 public:
  // `at` is the position of the thread's first entry.
  DEVICE TermSums(const Term* sums, Position at) : sums_(sums), at_(at) {}

  // `by_scale` is the logit's derivative by the scale.
  DEVICE void add(int i, const Modified& x, float by_scale, float d_score, bool has_prob) {
#pragma unroll
    for (int n = 0; n < kSums; ++n) {
      const bool is_scale = Spec::kSumsScale && n == kSums - 1;
      const float partial = n < kPartials ? x.partials[n] : is_scale ? by_scale : 1;
      const float part = has_prob ? d_score * partial : 0;
      if (along(n) == kKey) parts_[n][half_of(i)] += part;
      if (along(n) == kQuery) parts_[n][i / 4 * 2 + i % 2] += part;
      if (along(n) == kDistance) parts_[n][(i / 4 - half_of(i) + 1) * 2 + i % 2] += part;
      if (along(n) == kLookUp) send(n, x.offsets[n], part, true);
    }
  }

  DEVICE void finish() const {
#pragma unroll
    for (int n = 0; n < kSums; ++n) {
      if (along(n) == kKey) by_key(n);
      if (along(n) == kQuery) by_query(n);
      if (along(n) == kDistance) by_distance(n);
    }
  }

 private:
  // A tile's groups of eight columns.
  static constexpr int kGroups = kColumns / 8;

  DEVICE static Along along(int n) { return n < kPartials ? along_of(n) : kKey; }

  // Only masked entries lie outside the sums. They give zero, which is not sent.
  DEVICE void send(int n, i64 offset, float sum, bool is_sender) const {
    float* const to = const_cast<float*>(sums_[n].of<float>(at_)) + offset;
    if (is_sender && sum != 0) add_atomically(to, sum);
  }

  DEVICE static float with_lane(float x, int lane) { return x + __shfl_sync(kWholeWarp, x, lane); }

  // One step of a transposing reduction: lanes with `bit` set go on with the second of two sums,
  // and the others with the first.
  DEVICE static float halved(const float* two, int bit) {
    const bool is_second = lane_index() & bit;
    return (is_second ? two[1] : two[0]) +
           __shfl_xor_sync(kWholeWarp, is_second ? two[0] : two[1], bit);
  }

  DEVICE void by_key(int n) const {
    const int lane = lane_index();
    send(n, at_.key + lane % 2 * 8, with_lane(halved(parts_[n], 1), lane ^ 2), lane % 4 < 2);
  }

  DEVICE void by_query(int n) const {
    const int lane = lane_index();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float sum = with_lane(with_lane(halved(parts_[n] + 2 * group, 4), lane ^ 8), lane ^ 16);
      send(n, i64{at_.query + lane / 4} + 8 * group, sum, lane < 8);
    }
  }

  // In the lane of row r and quad member c, part 2 (m + 1) + j lies on diagonal 8 m + 2 c + j - r.
  DEVICE void by_distance(int n) const {
    const int r = lane_row(0), c = lane_index() % 4;
    const bool is_ahead = 2 * c > r;
    const auto part = [&](int m, int j) {
      return -1 <= m && m < kGroups ? parts_[n][2 * (m + 1) + j] : 0;
    };
    const auto on_my_diagonal = [&](int member) { return (r + 2 * (member - c) & 7) * 4 + member; };
    float before = 0;
#pragma unroll
    for (int m = -1; m <= kGroups; ++m) {
      // The odd columns join the even ones of the row above, and those of the top row wrap around.
      const float odd = r == 0 ? part(m - 1, 1) : part(m, 1);
      const float own = part(m, 0) + __shfl_sync(kWholeWarp, odd, lane_index() + 4 & 31);
      // All lanes turn to the eight diagonals that end with 8 m. Four of them share each.
      const float sum = with_lane(with_lane(is_ahead ? before : own, on_my_diagonal(c ^ 1)),
                                  on_my_diagonal(c ^ 2));
      send(n, i64{at_.key - at_.query} - 8 * m, sum, c == 0);
      before = own;
    }
  }

  const Term* const sums_;
  const Position at_;
  float parts_[kSums > 0 ? kSums : 1][2 * kGroups + 2] = {};
};

struct ClearArguments {
  float* sums;
  // The number of sums is 1024 * whole_blocks + rest, which need not fit 32 bits.
  int whole_blocks, rest;
};

extern "C" __global__ void __launch_bounds__(1024) flash_clear(const ClearArguments a) {
  if (blockIdx.x < a.whole_blocks || threadIdx.x < a.rest) {
    a.sums[u64{blockIdx.x} * blockDim.x + threadIdx.x] = 0;
  }
}
