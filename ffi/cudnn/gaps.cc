#include "cudnn/gaps.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "common/driver.h"
#include "cudnn/kernels/gaps_arguments.h"
#include "cudnn/own_kernels.h"

namespace fmha::cudnn {
namespace {

using gaps::Ragged;

constexpr size_t kMaxOutputs = 3;
constexpr unsigned kWarp = 32, kThreads = 256;
constexpr uint32_t kMinusInfinity = 0xFF800000;

const int* Input(const Description& description, const std::vector<void*>& buffers,
                 const std::string& name) {
  const Tensor* tensor = Find(description, name);
  Require(tensor && tensor->dtype == DType::kInt32,
          "'fill_gaps' needs the int32 input '" + name + "'");
  return static_cast<const int*>(Buffer(description, buffers, name));
}

}  // namespace

CUfunction GapKernel(int device) { return OwnKernel("gaps.cuh", {}, "fmha_fill_gaps", device); }

void FillGaps(CUfunction kernel, const Description& description, CUstream stream,
              const std::vector<void*>& buffers) {
  const size_t count = description.outputs.size();
  Require(count <= kMaxOutputs, "'fill_gaps' takes at most three outputs");
  Ragged outputs[kMaxOutputs] = {};
  int64_t most_tokens = 0;
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = description.outputs[i];
    const bool keys = IsKeySide(tensor);
    const int64_t tokens = keys ? *description.total_keys : *description.total_queries;
    outputs[i] = {static_cast<unsigned*>(buffers[description.inputs.size() + i]),
                  Input(description, buffers, *tensor.ragged_offsets),
                  Input(description, buffers, keys ? "kv_lengths" : "q_lengths"),
                  static_cast<int32_t>(tokens),
                  static_cast<int32_t>(tensor.strides[2]),
                  static_cast<int32_t>(tensor.bytes / tokens / 4),
                  tensor.name == "stats" ? kMinusInfinity : 0};
    most_tokens = std::max(most_tokens, tokens);
  }
  int32_t slots = description.outputs.at(0).dims[0];
  void* arguments[] = {&outputs[0], &outputs[1], &outputs[2], &slots};
  const unsigned blocks = (most_tokens * kWarp + kThreads - 1) / kThreads;
  Launch(kernel, {{blocks, unsigned(count)}, {kThreads}}, stream, arguments);
}

}  // namespace fmha::cudnn
