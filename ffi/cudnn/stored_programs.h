// What only programs that release 0.1.0 exported need. The package no longer writes such calls.
//
// - The target jax_cudnn_fmha_with_bounds, whose handler calls RunWithBounds below.
// - The fp8 forward pass: DType::kE4M3, and GraphBuilder::Fp8Forward. That stands in graph.h,
//   because only one translation unit includes cudnn-frontend.
#pragma once

#include <string_view>

#include "common/executable.h"

namespace fmha::cudnn {

// Runs a version 1 description of either pass with a band that is known only at run time. One more
// input, int32[2], replaces "left_bound" and "right_bound", and a negative entry means no bound.
// Unlike Executable::Run, this waits for the stream and may build a plan, so it cannot be captured.
void RunWithBounds(std::string_view description, int device, CUstream stream, Buffers buffers);

}  // namespace fmha::cudnn
