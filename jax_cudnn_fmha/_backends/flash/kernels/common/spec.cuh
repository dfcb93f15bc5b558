// Default values for the `struct Spec` that a kernel is compiled for.
//
// specs/ in Python generates a `Spec` with the constants that one kernel reads, and says what each
// means. Headers that several kernels share also test for features that some of them lack. `Spec`
// inherits those constants from here.
#pragma once

#include "ptx/floats.cuh"
#include "score/hooks.cuh"

struct SpecDefaults {
  // Without a bias.
  static constexpr bool kHasBias = false, kBiasByQuery = false, kBiasByKey = false;
  static constexpr bool kSharesBias = false, kGoesByHead = false;
  using BiasElement = float32;
  using BiasBits = u32;

  // Without `dropout_rng`.
  static constexpr bool kDraws = false, kDrawsAtPositions = false;
  static constexpr int kKept = 0;

  // Outside the forward and decode kernels.
  static constexpr bool kSplitsP = false, kRoundsLse = false, kHasLongRows = false;
  static constexpr bool kHasFollower = false, kIsFp8 = false;
  static constexpr int kStrips = 1;

  // Outside the decode kernel.
  static constexpr bool kHasFewRows = false, kInterleaves = false, kKeepsKeys = false;
  static constexpr bool kLoadsInAllWarps = false, kHasTokenScales = false;
  static constexpr int kRawStages = 0;

  // Outside the backward kernel.
  static constexpr bool kIsKeyStationary = false, kSumsDq = false, kUsesSemaphore = false;
  static constexpr bool kIsAccurate = false;
  static constexpr int kShareColumns = 64;

  // Outside the kernels in sparse/.
  static constexpr bool kGathers = false, kHasKeylessWarpgroup = false;
  static constexpr int kBoxRows = 0;

  // In a kernel that neither writes nor reads the output.
  static constexpr int kRemainderBytes = 0;

  // In a kernel whose sums are never long.
  static constexpr int kParkTokens = 0;
};
