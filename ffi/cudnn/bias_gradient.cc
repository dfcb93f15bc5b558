#include "cudnn/bias_gradient.h"

#include <algorithm>
#include <string>

#include "common/driver.h"
#include "cudnn/own_kernels.h"

namespace fmha::cudnn {
namespace {

using namespace bias_gradient;

void Need(bool condition, const std::string& what) { Require(condition, "'only_dbias' " + what); }

bool Takes(const Tensor& x, DType half) {
  if (x.ragged_offsets) return false;
  if (x.name == "q" || x.name == "k" || x.name == "v" || x.name == "do") {
    return x.dtype == half && IsTokenMajor(x) && x.dims[3] % 8 == 0;
  }
  if (!IsContiguous(x)) return false;
  if (x.name == "bias" || x.name == "dbias") return x.dtype == half || x.dtype == DType::kFloat32;
  if (x.name == "mask" || x.name == "dropout_mask") return x.dtype == DType::kBool;
  if (x.name == "q_lengths" || x.name == "kv_lengths") return x.dtype == DType::kInt32;
  return x.name == "row_stats" && x.dtype == DType::kFloat32;
}

void CheckTensors(const Description& description) {
  const auto has = [&](const char* name) { return Find(description, name) != nullptr; };
  const DType half = Find(description, "q")->dtype;
  Need(half == DType::kFloat16 || half == DType::kBFloat16, "needs 16 bits");
  Need(description.outputs.size() == 1 && description.outputs[0].name == "dbias",
       "needs the one output 'dbias'");
  Need(has("do") && has("row_stats") && has("bias"), "needs 'do', 'row_stats' and 'bias'");
  Need(has("q_lengths") == has("kv_lengths"), "needs both lengths or neither");
  Need(has("dropout_mask") == description.dropout_rate.has_value(),
       "needs 'dropout_mask' and 'dropout_rate', or neither");
  for (const auto* list : {&description.inputs, &description.outputs}) {
    for (const Tensor& x : *list) Need(Takes(x, half), "cannot take this '" + x.name + "'");
  }
}

int64_t Blocks(const Arguments& a) {
  const int64_t down = (a.queries + kRows - 1) / kRows, across = (a.keys + kKeys - 1) / kKeys;
  return down * across * a.example_parts * a.head_parts;
}

Switches Variant(const Description& description) {
  const auto is = [&](const char* name, DType dtype) {
    return Find(description, name)->dtype == dtype;
  };
  const auto has = [&](const char* name) { return Find(description, name) != nullptr; };
  return {{"FMHA_FLOAT16", is("q", DType::kFloat16)},
          {"FMHA_FLOAT32_BIAS", is("bias", DType::kFloat32)},
          {"FMHA_FLOAT32_RESULT", is("dbias", DType::kFloat32)},
          {"FMHA_LENGTHS", has("q_lengths")},
          {"FMHA_MASK", has("mask")},
          {"FMHA_DROPOUT", has("dropout_mask")}};
}

// Encodes a TMA tensor map whose box is `tokens` x kColumns, swizzled as wgmma reads it.
void MapTokens(TokenMap& map, const Tensor& x, void* data, uint32_t tokens) {
  static_assert(sizeof(TokenMap) == sizeof(CUtensorMap));
  const auto size = [&](int axis) { return uint64_t(x.dims[axis]); };
  const auto bytes = [&](int axis) { return uint64_t(2 * x.strides[axis]); };
  const TensorLayout layout = {/*element_bytes=*/2,
                               /*swizzle_bytes=*/128,
                               {size(3), size(1), size(2), size(0)},
                               {bytes(1), bytes(2), bytes(0)},
                               {kColumns, 1, tokens, 1}};
  EncodeTensorMap(reinterpret_cast<CUtensorMap*>(&map), layout, data);
}

Scores Broadcasting(const Tensor* x, void* data) {
  if (!x) return {};
  const auto stride = [&](int axis) { return x->dims[axis] == 1 ? 0 : x->strides[axis]; };
  return {data, stride(0), stride(1), stride(2), int(x->dims[3] - 1)};
}

// The kernel's arguments without the addresses. Whatever the kernel assumes is checked here.
Arguments Sizes(const Description& description) {
  Need(description.pass == Pass::kBackward && !description.score_program && !description.splits,
       "needs a backward pass without a 'score_program' or 'pieces'");
  CheckTensors(description);
  const Tensor &q = *Find(description, "q"), &v = *Find(description, "v");
  const Tensor &bias = *Find(description, "bias"), &d_bias = description.outputs[0];
  Arguments a = {};
  a.examples = q.dims[0], a.heads = q.dims[1], a.queries = q.dims[2], a.k_size = q.dims[3];
  a.group = a.heads / v.dims[1], a.keys = v.dims[2], a.v_size = v.dims[3];
  a.example_parts = d_bias.dims[0], a.head_parts = d_bias.dims[1];
  Need(a.heads % v.dims[1] == 0, "needs whole groups of heads");
  // The examples and heads that one partial sum of dbias adds up must all read the same bias.
  const auto has_parts = [&](int axis) {
    return bias.dims[axis] <= d_bias.dims[axis] && d_bias.dims[axis] <= q.dims[axis];
  };
  const auto is_full = [&](const Tensor& x) {
    return x.dims[2] == a.queries && x.dims[3] == a.keys;
  };
  Need(has_parts(0) && has_parts(1) && is_full(bias) && is_full(d_bias),
       "cannot take the dims of 'bias' and 'dbias'");
  Need(std::max({a.examples, a.heads, a.queries, a.keys, a.k_size, a.v_size}) <= kMostTokens &&
           Blocks(a) <= INT32_MAX,
       "cannot take these sizes");

  const Band band = BandFor(description, "only_dbias");
  a.left = band.left, a.right = band.right, a.bottom_right = description.bottom_right;
  a.scale = description.scale;
  a.dropout_scale = 1 / (1 - description.dropout_rate.value_or(0));
  return a;
}

}  // namespace

void CheckBiasGradient(const Description& description) { Sizes(description); }

BiasGradient::BiasGradient(const Description& description, int device)
    : sizes_(Sizes(description)), description_(description) {
  kernel_ = OwnKernel("bias_gradient.cuh", Variant(description), "fmha_bias_gradient", device,
                      sizeof(Shared));
}

void BiasGradient::Run(CUstream stream, const std::vector<void*>& buffers) const {
  const auto data = [&](const char* name) { return Buffer(description_, buffers, name); };
  const auto scores = [&](const char* name) {
    return Broadcasting(Find(description_, name), data(name));
  };
  Arguments a = sizes_;
  MapTokens(a.q, *Find(description_, "q"), data("q"), kRows);
  MapTokens(a.k, *Find(description_, "k"), data("k"), kKeys);
  MapTokens(a.v, *Find(description_, "v"), data("v"), kKeys);
  MapTokens(a.d_out, *Find(description_, "do"), data("do"), kRows);
  a.bias = scores("bias"), a.d_bias = scores("dbias");
  a.mask = scores("mask"), a.dropout_mask = scores("dropout_mask");
  a.row_stats = data("row_stats");
  a.q_lengths = static_cast<const int*>(data("q_lengths"));
  a.kv_lengths = static_cast<const int*>(data("kv_lengths"));
  void* arguments[] = {&a};
  Launch(kernel_, {{unsigned(Blocks(a))}, {kThreads}, sizeof(Shared)}, stream, arguments);
}

}  // namespace fmha::cudnn
