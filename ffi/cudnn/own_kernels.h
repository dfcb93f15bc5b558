// The kernels of ours that a version 1 description can name. The extension holds their source.
#pragma once

#include <cuda.h>

#include <map>
#include <string>

namespace fmha::cudnn {

// Macros for a kernel's source, each defined as 0 or 1.
using Switches = std::map<std::string, bool>;

// Compiles a file of kernels/ with cuDNN's NVRTC, once for each variant, and loads one kernel of
// it. Call it outside stream capture.
CUfunction OwnKernel(const std::string& file, const Switches& switches, const std::string& name,
                     int device, int shared_bytes = 0);

}  // namespace fmha::cudnn
