// The epilogue: scales a warp's 16 rows of a result, rounds them and stores them to global memory.
#pragma once
#include "common/operands.cuh"
#include "scheduler/schedule.cuh"

// Gathered tiles leave no shared memory through which TMA could store.
using ResultMap = Either<kIsFloat32, TokenView<float>,
                         Either<Spec::kGathers, TokenView<unsigned short>, TensorMap>>;

// A factor for each of a thread's two rows. A row that is not live gives exact zeros.
struct RowFactors {
  float values[2];
  bool is_live[2];
};

template <int kCount>
DEVICE void pack(u32 (&pairs)[kCount], const float (&x)[2 * kCount], const RowFactors& factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const u32 pair = pack(x[2 * i] * factors.values[i % 2], x[2 * i + 1] * factors.values[i % 2]);
    pairs[i] = factors.is_live[i % 2] ? pair : 0;
  }
}

// A TMA store goes through a strip of shared memory. Without staging memory that is the warp's rows
// of the stationary tile, which delays the next task's load.
template <int kCount, typename Stationary>
DEVICE void send(const float (&x)[kCount], const RowFactors& factors, const OpaqueMap& to,
                 const Task& task, int warp, const Staging* staging, const Stationary& stationary,
                 int column = 0) {
  u32 rounded[kCount / 2];
  pack(rounded, x, factors);
  if constexpr (kHasStaging) {
    staging[warp].strip(0).send(rounded, to, corner_of(task, warp), column);
  } else {
    sync_warpgroup();
    stationary.strip(warp * kWarpRows).send(rounded, to, corner_of(task, warp), column);
  }
}

// In 16 bits without TMA, neighbouring lanes trade, so that a quad writes a whole sector.
// `corner_of(row)` says where a row lies.
template <int kCount, typename CornerOf>
DEVICE void store_rows(const float (&x)[kCount], const RowFactors& factors,
                       const TokenView<unsigned short>& to, CornerOf corner_of) {
  u32 pairs[kCount / 2];
  pack(pairs, x, factors);
  const bool is_odd = lane_index() % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Corner at = corner_of(lane_row(half));
    const int first = 8 * is_odd + (lane_index() & 2) * 2,
              columns = at.token < to.tokens ? to.size - first : 0;
    uint2* const row = reinterpret_cast<uint2*>(to.row(at) + first);
#pragma unroll
    for (int k = 0; k < kCount / 8; ++k) {
      const u32 left = pairs[4 * k + half], right = pairs[4 * k + 2 + half];
      const u32 theirs = __shfl_xor_sync(kWholeWarp, is_odd ? left : right, 1);
      if (16 * k < columns) row[4 * k] = is_odd ? uint2{theirs, right} : uint2{left, theirs};
    }
  }
}

template <int kCount, typename Stationary>
DEVICE void send(const float (&x)[kCount], const RowFactors& factors,
                 const TokenView<unsigned short>& to, const Task& task, int warp, const Staging*,
                 const Stationary&, int column = 0) {
  store_rows(x, factors, to.from(column), [&](int row) {
    Corner at = corner_of(task, warp);
    at.token += row;
    return at;
  });
}

// In float32, a quad's pairs already fill a sector.
template <int kCount, typename... Unused>
DEVICE void send(const float (&x)[kCount], const RowFactors& factors, const TokenView<float>& to,
                 const Task& task, int warp, const Unused&...) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float factor = factors.values[half_of(i)];
    const float2 pair = {x[i] * factor, x[i + 1] * factor};
    float* const place = to.pair(corner_of(task, warp), i);
    if (place) *reinterpret_cast<float2*>(place) = factors.is_live[half_of(i)] ? pair : float2{};
  }
}
