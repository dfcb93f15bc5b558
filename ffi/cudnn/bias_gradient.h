// Computes a bias gradient alone, in a kernel of ours.
//
// cuDNN stores the gradient of every score in 16 bits, and sums those. This kernel computes the
// scores again, one tile of the bias at a time, and sums in float32 over the examples and heads
// that share the tile. It needs no workspace, and leaves cuDNN free to fuse dQ into its own kernel.
#pragma once

#include <cuda.h>

#include <vector>

#include "cudnn/description.h"
#include "cudnn/kernels/bias_gradient_arguments.h"

namespace fmha::cudnn {

// Throws std::invalid_argument unless the kernel can do all that the description asks.
void CheckBiasGradient(const Description& description);

class BiasGradient {
 public:
  // Compiles the kernel, once for each device and variant. It needs a Hopper GPU. Call it outside
  // stream capture.
  BiasGradient(const Description& description, int device);

  // `buffers` holds the inputs, then the outputs, in the order of the description.
  void Run(CUstream stream, const std::vector<void*>& buffers) const;

 private:
  bias_gradient::Arguments sizes_;
  Description description_;
  CUfunction kernel_;
};

}  // namespace fmha::cudnn
