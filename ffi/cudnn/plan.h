// Execution plans: built from a description, cached, and run.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cudnn/bias_gradient.h"
#include "cudnn/description.h"
#include "cudnn/split_kv.h"

namespace cudnn_frontend::graph {
class Graph;
}

namespace fmha::cudnn {

// cuDNN has no kernel for a well-formed description.
class Refusal : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The engine id of a plan that runs no cuDNN graph.
inline constexpr int64_t kNoEngine = -1;

struct Plan {
  Description description;
  int64_t engine;
  int64_t workspace_bytes;
  std::shared_ptr<cudnn_frontend::graph::Graph> graph;
  // Our own kernels, if the description asks for them.
  CUfunction gap_kernel = nullptr;
  std::unique_ptr<const BiasGradient> bias_gradient = {};
  std::optional<SplitKv> split_kv = {};
  // Guards the warm-up in executable.cc, which each plan needs once.
  std::unique_ptr<std::once_flag> rehearsed = std::make_unique<std::once_flag>();
};

// Compiles the plan, or returns the cached one. Safe to call from any thread. Both building a plan
// and dropping the last reference to one wait for the whole device.
std::shared_ptr<const Plan> GetPlan(std::string_view description, int device);

// Asks cuDNN which engine it would choose on a GPU that need not be present.
// `device_json` is a serialised cuDNN device-properties descriptor.
int64_t CheckSupport(std::string_view description, const std::string& device_json);

// `buffers` holds the inputs, then the outputs, in the order of the description.
void Execute(const Plan& plan, int device, CUstream stream, const std::vector<void*>& buffers,
             void* workspace);

struct CacheInfo {
  size_t size, capacity, builds;
};
CacheInfo PlanCacheInfo();

}  // namespace fmha::cudnn
