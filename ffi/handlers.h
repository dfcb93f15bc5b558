// The XLA FFI handlers. A call has a "description" attribute, and from version 2 on a "cubin".
#pragma once

#include "xla/ffi/api/c_api.h"

namespace fmha {

// The state that XLA keeps for each call of a program. Register it before the handlers.
extern XLA_FFI_TypeId* const kStateId;
extern const XLA_FFI_TypeInfo* const kStateInfo;

// Creates a call's state, possibly on a machine without a GPU.
extern XLA_FFI_Handler* const kInstantiate;
// Builds plans and loads kernels, which may wait for the device. XLA runs this stage before a
// program's first kernel, and before it captures a command buffer.
extern XLA_FFI_Handler* const kInitialize;
extern XLA_FFI_Handler* const kForward;
extern XLA_FFI_Handler* const kBackward;

// See cudnn/stored_programs.h. This handler has one stage, and joins no command buffer.
extern XLA_FFI_Handler* const kWithBounds;

// For tests: fill results and workspace with NaN before each call, which exposes any reliance on
// memory that a kernel leaves unwritten.
void SetPoison(bool enabled);

}  // namespace fmha
