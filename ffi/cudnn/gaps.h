// Fills the tokens between the segments of a ragged tensor, which cuDNN leaves unwritten.
//
// A select in XLA would read and write every token. This touches only the gaps.
#pragma once

#include <cuda.h>

#include <vector>

#include "cudnn/description.h"

namespace fmha::cudnn {

// Compiles the kernel, once for each device. Call it outside stream capture.
CUfunction GapKernel(int device);

// Writes -inf to the gaps of "stats" and 0 to those of the other outputs. `buffers` holds the
// inputs, then the outputs, in the order of the description.
void FillGaps(CUfunction kernel, const Description& description, CUstream stream,
              const std::vector<void*>& buffers);

}  // namespace fmha::cudnn
