// The XLA FFI handlers. Each takes the described inputs, and returns the described outputs
// followed by the workspace.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace fmha {

// Builds the plan. XLA runs this stage before it captures a command buffer.
extern XLA_FFI_Handler* const kInitialize;
extern XLA_FFI_Handler* const kForward;
extern XLA_FFI_Handler* const kBackward;

// Runs either pass with the band that one more input, int32[2], gives at run time; a negative bound
// is none. cuDNN takes bounds only from the host, so this one cannot join a command buffer.
extern XLA_FFI_Handler* const kWithBounds;

// For tests: fill outputs and workspace with NaN before each call, which exposes any reliance on
// memory that cuDNN leaves unwritten.
void SetPoison(bool enabled);

}  // namespace fmha
