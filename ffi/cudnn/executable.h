// Runs a version 1 description. A call takes the described inputs, and returns the described
// outputs followed by the workspace.
#pragma once

#include <memory>
#include <string_view>

#include "common/executable.h"

namespace fmha::cudnn {

// Gets the description's plan and has cuDNN load its kernels, without touching the buffers. The
// result keeps the plan alive.
std::unique_ptr<Executable> Load(std::string_view description, int device, const Buffers& buffers);

}  // namespace fmha::cudnn
