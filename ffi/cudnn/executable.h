// Runs a version 1 description. A call takes the described inputs, and returns the described
// outputs followed by the workspace.
#pragma once

#include <memory>
#include <string_view>

#include "common/executable.h"

namespace fmha::cudnn {

// Gets the plan, keeps it alive and warms it up. The buffers are not touched.
std::unique_ptr<Executable> Load(std::string_view description, int device, const Buffers& buffers);

// Runs either pass with the band that one more input, int32[2], gives at run time; a negative bound
// is none. It waits for that input and builds plans as it runs, so only stored programs call it.
void RunWithBounds(std::string_view description, int device, CUstream stream, Buffers buffers);

}  // namespace fmha::cudnn
