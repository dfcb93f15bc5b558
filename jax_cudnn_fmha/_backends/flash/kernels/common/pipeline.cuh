// The roles of a thread block's warps, and the ring buffers that carry loads to the consumers.
//
// A block keeps a stationary tile of kRows tokens, and streams the other side past it in tiles of
// kColumns tokens. One streamed tile is one step.
//
// This is the base of all attention kernels, and brings common/tile.cuh, token_view.cuh and ptx/.
#pragma once
#include "common/tile.cuh"

// On Hopper the first warpgroup is the producer, and the others are consumers. A portable block has
// only consumers.
constexpr int kProducerWarps = kIsPortable ? 0 : 4, kConsumerWarps = Spec::kRows / kWarpRows;
// With wide heads, a follower warpgroup shares the consumers' rows. See sm90/wide_attention.cuh.
constexpr int kFollowerWarps = 4 * Spec::kHasFollower;
constexpr int kThreads = Spec::kThreads;
// The strips of 16 rows that a warp computes. Only the portable forward kernel may have two.
constexpr int kStrips = Spec::kStrips;
static_assert(kThreads == 32 * (kProducerWarps + kConsumerWarps / kStrips + kFollowerWarps));
constexpr int kRows = Spec::kRows, kColumns = Spec::kColumns;
constexpr int kHeadSize = Spec::kHeadSize, kValueSize = Spec::kValueSize;
constexpr bool kIsAccurate = Spec::kIsAccurate;
constexpr bool kUsesSemaphore = Spec::kUsesSemaphore;
// The producer's warps that add to dQ in order. See sm90/dq_semaphore.cuh.
constexpr int kAdderWarps = kUsesSemaphore * Spec::kRows / kWarpgroupRows;
// Under `dropout_rng`, the producer's remaining warps draw its bits. See score/dropout.cuh.
constexpr bool kDraws = Spec::kDraws;
constexpr int kDrawingWarps = kProducerWarps - 1 - kAdderWarps;

DEVICE bool is_follower() { return kFollowerWarps > 0 && threadIdx.x >= kThreads - 128; }

// Which 16 of the block's rows a consumer's or a follower's warp has.
DEVICE int among_rows(int warp) { return kFollowerWarps > 0 ? warp % 4 : warp; }

// Whether the producer's threads write the slots themselves. See sm90/decode_widener.cuh.
constexpr bool kWidens = Spec::kRawStages > 0;

// A pipeline index counts a ring's uses from 0. This splits it into a slot and a barrier phase.
template <int kStages>
struct PipeIndex {
  u32 stage, phase;

  DEVICE PipeIndex(u32 stage, u32 phase) : stage(stage), phase(phase) {}
  DEVICE PipeIndex(u32 pipe_index) : PipeIndex(pipe_index % kStages, pipe_index / kStages) {}
};

// The full and empty barriers of kStages slots in shared memory, with a note on what each slot
// holds. The producer and the consumers each go through the pipeline indices in order.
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

  // Waits until a slot is empty. The producer then fills it, and arrives on its full barrier.
  DEVICE u32 acquire(PipeIndex<kStages> pipe_index) {
    empty[pipe_index.stage].wait(pipe_index.phase - 1);
    return pipe_index.stage;
  }

  // Hands the consumers a note, without loading anything.
  DEVICE void post(PipeIndex<kStages> pipe_index, const Note& note) {
    const u32 stage = acquire(pipe_index);
    notes[stage] = note;
    full[stage].arrive();
  }

  // Waits, in each consumer warp, until a slot is full. The proxy fence is here because in the
  // producer it would wait for all loads in flight.
  DEVICE u32 wait(PipeIndex<kStages> pipe_index) {
    full[pipe_index.stage].wait(pipe_index.phase);
    if (kWidens) fence_async_proxy();
    return pipe_index.stage;
  }

  // Waits until a slot is full, and returns its note.
  DEVICE const Note& receive(PipeIndex<kStages> pipe_index) { return notes[wait(pipe_index)]; }

  DEVICE void release(PipeIndex<kStages> pipe_index) {
    __syncwarp();
    if (lane_index() == 0) empty[pipe_index.stage].arrive();
  }
};

// One of the loads that bring a step's K and V.
struct Load {
  u32 pipe_index;  // In the ring that it fills.
  bool is_value;
  int column;
  int side;  // Which half of the decode producer's warps serves its slot: 0 or 1.
};

// Whether each warp has shared memory of its own for the epilogue. See epilogue/store.cuh.
constexpr bool kHasStaging = Spec::kStagingPanels > 0;
// Whether the stationary tile's slot is released before the epilogue, which otherwise reuses it.
constexpr bool kFreesStationaryEarly = kHasStaging || Spec::kParts > 0 || Spec::kGathers;
using Staging = Tile<kWarpRows, kPanelColumns*(kHasStaging ? Spec::kStagingPanels : 1)>;

// The block's shared memory. The launch leaves out the last members of `Shared` if the spec does
// not use them. The slots of the bias come at the very end.
template <typename Shared>
DEVICE Shared& shared_memory_as() {
  constexpr int kBiasBytes = decltype(Shared::bias)::kSlotBytes;
  static_assert(sizeof(Shared) - Shared::kUnusedBytes + kBiasBytes <= Spec::kSharedBytes);
  return *reinterpret_cast<Shared*>(shared_memory());
}
