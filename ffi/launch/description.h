// Version 2 of the description: launches of kernels whose binary comes with the call. It knows
// nothing of attention. docs/description.md is its reference.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/driver.h"
#include "common/executable.h"

namespace fmha::launch {

inline constexpr int64_t kVersion = 2;

// The largest struct of kernel arguments that every driver takes.
inline constexpr size_t kMostArgumentBytes = 4096;

// A member of a kernel's arguments that depends on a buffer's address.
struct Binding {
  size_t place;   // The member's byte offset in the struct.
  size_t buffer;  // Counts through the inputs and then the results.
  int64_t offset;
  std::optional<TensorLayout> layout;  // Set for a tensor map, and unset for a pointer.
};

// A kernel takes one struct, in which each member is aligned to its own size.
struct KernelLaunch {
  std::string kernel;
  Grid grid;
  std::vector<char> arguments;  // The struct, with its scalars filled in.
  std::vector<Binding> bindings;
  std::vector<size_t> places;  // The byte offset of each member.
};

struct Description {
  Pass pass;
  int sm;
  size_t inputs;
  std::vector<int64_t> buffer_bytes;
  std::vector<KernelLaunch> launches;
};

// Throws std::invalid_argument, naming the cause, unless the text is well-formed, the binary is the
// one that it describes, and both are for a GPU of compute capability `sm`.
Description ParseDescription(std::string_view text, std::string_view cubin, int sm);

}  // namespace fmha::launch
