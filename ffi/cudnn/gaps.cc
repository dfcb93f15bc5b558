#include "gaps.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "libraries.h"

namespace fmha {
namespace {

constexpr size_t kMaxOutputs = 3;
constexpr unsigned kWarp = 32, kThreads = 256;
constexpr uint32_t kMinusInfinity = 0xFF800000;

// The kernel's source repeats this.
struct Ragged {
  void* words;
  const void* offsets;
  const void* lengths;
  int32_t tokens, token_elements, token_words;
  uint32_t fill;
};

// A warp takes one token, and seeks the last slot that starts at or before it.
constexpr char kSource[] = R"(
struct Ragged {
  unsigned* words;
  const int* offsets;
  const int* lengths;
  int tokens, token_elements, token_words;
  unsigned fill;
};

extern "C" __global__ void fmha_fill_gaps(Ragged first, Ragged second, Ragged third, int slots) {
  const Ragged x = blockIdx.y == 0 ? first : blockIdx.y == 1 ? second : third;
  const long long token = (1LL * blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (token >= x.tokens) return;
  const long long element = token * x.token_elements;
  int after = 0;
  for (int end = slots; after < end;) {
    const int middle = (after + end) / 2;
    if (x.offsets[middle] <= element) after = middle + 1; else end = middle;
  }
  const int slot = after - 1;
  if (slot >= 0 && element < x.offsets[slot] + 1LL * x.lengths[slot] * x.token_elements) return;
  for (int word = threadIdx.x % 32; word < x.token_words; word += 32) {
    x.words[token * x.token_words + word] = x.fill;
  }
}
)";

void* Input(const Description& description, const std::vector<void*>& buffers,
            const std::string& name) {
  const Tensor* tensor = Find(description, name);
  Require(tensor && tensor->dtype == DType::kInt32,
          "'fill_gaps' needs the int32 input '" + name + "'");
  return Buffer(description, buffers, name);
}

}  // namespace

CUfunction GapKernel(int device) { return Kernel(kSource, "fmha_fill_gaps", device); }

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
    outputs[i] = {buffers[description.inputs.size() + i],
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
  Launch(kernel, {blocks, unsigned(count), kThreads}, stream, arguments);
}

}  // namespace fmha
