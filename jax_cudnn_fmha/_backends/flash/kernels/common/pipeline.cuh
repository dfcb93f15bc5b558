// A block's warps, and the rings through which loads reach those that compute.
//
// A block owns kRows rows at a time, and the other side passes by in tiles of kColumns.
#pragma once

#include "common/tile.cuh"

// On Hopper the first warpgroup of a block produces, and the others consume.
constexpr int kProducerWarps = kIsPortable ? 0 : 4, kConsumerWarps = Spec::kRows / kWarpRows;
// With wide heads, one more warpgroup has the same rows. See sm90/wide_attention.cuh.
constexpr int kFollowerWarps = 4 * Spec::kHasFollower;
constexpr int kThreads = Spec::kThreads;
// In the portable forward pass, one warp may stand for two.
constexpr int kStrips = Spec::kStrips;
static_assert(kThreads == 32 * (kProducerWarps + kConsumerWarps / kStrips + kFollowerWarps));
constexpr int kRows = kConsumerWarps * kWarpRows, kColumns = Spec::kColumns;
constexpr int kHeadSize = Spec::kHeadSize, kValueSize = Spec::kValueSize;
// For `accurate_grad`.
constexpr bool kIsAccurate = Spec::kIsAccurate;
// If blocks take turns at the sums of dQ, some of the producer's warps do that. See
// sm90/dq_semaphore.cuh.
constexpr bool kUsesSemaphore = Spec::kUsesSemaphore;
constexpr int kAdderWarps = kUsesSemaphore * Spec::kRows / kWarpgroupRows;
// Under `dropout_rng`, the rest of them draw its bits. See score/dropout.cuh.
constexpr bool kDraws = Spec::kDraws;
constexpr int kDrawingWarps = kProducerWarps - 1 - kAdderWarps;

DEVICE bool is_follower() { return kFollowerWarps > 0 && threadIdx.x >= kThreads - 128; }

// Which 16 of the block's rows a consumer's warp has.
DEVICE int among_rows(int warp) { return kFollowerWarps > 0 ? warp % 4 : warp; }

// Whether the producer's threads fill the slots themselves. See sm90/decode_widener.cuh.
constexpr bool kWidens = Spec::kRawStages > 0;

// A turn's place in a ring of kStages slots.
template <int kStages>
struct PipeIndex {
  u32 stage, phase;

  DEVICE PipeIndex(u32 stage, u32 phase) : stage(stage), phase(phase) {}
  DEVICE PipeIndex(u32 pipe_index) : PipeIndex(pipe_index % kStages, pipe_index / kStages) {}
};

// Guards kStages slots in shared memory, and has a note on what each holds. Both sides number their
// turns from 0, and take them in order.
template <typename Note, int kStages>
struct Ring {
  Note notes[kStages];
  Barrier full[kStages], empty[kStages];

  DEVICE void init(int readers = kConsumerWarps, int writers = 1) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(writers);
      empty[i].init(readers);
    }
  }

  // For the producer, which then fills the slot and arrives on its barrier.
  DEVICE u32 acquire(PipeIndex<kStages> pipe_index) {
    empty[pipe_index.stage].wait(pipe_index.phase - 1);
    return pipe_index.stage;
  }

  // For each consumer warp. In the producer, the fence would wait for all loads that are under way.
  DEVICE u32 wait(PipeIndex<kStages> pipe_index) {
    full[pipe_index.stage].wait(pipe_index.phase);
    if (kWidens) fence_async_proxy();
    return pipe_index.stage;
  }

  DEVICE void release(PipeIndex<kStages> pipe_index) {
    __syncwarp();
    if (lane_index() == 0) empty[pipe_index.stage].arrive();
  }
};

// One of the loads that bring a step's keys and values.
struct Load {
  u32 pipe_index;  // In its ring.
  bool is_value;
  int column;
  int side;  // 0 or 1, and always the same for one slot.
};

// Where a warp's results wait for their store. See epilogue/store.cuh.
constexpr bool kHasStaging = Spec::kStagingPanels > 0;
// Whether the slot of a block's own rows is free before their results are stored.
constexpr bool kFreesStationaryEarly = kHasStaging || Spec::kParts > 0;
using Staging = Tile<kWarpRows, kPanelColumns*(kHasStaging ? Spec::kStagingPanels : 1)>;

// A variant has no memory for the last members of `Shared` if it does not use them. The slots of
// its ring for the bias follow.
template <typename Shared>
DEVICE Shared& shared_memory_as() {
  constexpr int kBiasBytes = decltype(Shared::bias)::kSlotBytes;
  static_assert(sizeof(Shared) - Shared::kUnusedBytes + kBiasBytes <= Spec::kSharedBytes);
  return *reinterpret_cast<Shared*>(shared_memory());
}
