// Runs a version 2 description.
#pragma once

#include <memory>
#include <string_view>

#include "common/executable.h"

namespace fmha::launch {

// Loads the binary and finds its kernels, so that a run only fills in addresses and launches.
std::unique_ptr<Executable> Load(std::string_view description, std::string_view cubin, int device);

}  // namespace fmha::launch
