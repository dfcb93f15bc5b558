#include "cudnn/split_kv.h"

#include <algorithm>
#include <string>

#include "common/driver.h"
#include "cudnn/own_kernels.h"

namespace fmha::cudnn {
namespace {

using split_kv::kLargestHead;
using split_kv::kTile;

// About as many warps as a GPU runs at once.
constexpr int64_t kMergeWarps = 4096;
constexpr int64_t kAlignment = 256, kSplitThreads = 256, kMostSplitBlocks = 256;

int64_t Divided(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The kernels' arguments without the pointers. Whatever the kernels assume is checked here.
split_kv::Arguments Sizes(const Description& whole) {
  const Tensor &q = *Find(whole, "q"), &k = *Find(whole, "k"), &v = *Find(whole, "v");
  const Tensor* table = Find(whole, "page_table");
  const std::vector<Tensor>& outputs = whole.outputs;
  Require(outputs.size() == 2 && outputs[0].name == "o" && outputs[1].name == "stats",
          "'pieces' needs the outputs 'o' and 'stats'");
  Require(whole.pass == Pass::kForward && !whole.score_program,
          "'pieces' needs a forward pass without a 'score_program'");
  for (const auto* list : {&whole.inputs, &whole.outputs}) {
    for (const Tensor& x : *list) {
      const bool tokens = x.name == "q" || x.name == "k" || x.name == "v" || x.name == "o";
      const bool integers = x.name == "q_lengths" || x.name == "kv_lengths" ||
                            x.name == "first_keys" || x.name == "page_table";
      const bool fits =
          tokens ? IsTokenMajor(x) && x.dtype == q.dtype && x.dims[3] % 8 == 0
                 : IsContiguous(x) && (integers ? x.dtype == DType::kInt32
                                                : x.name == "stats" && x.dtype == DType::kFloat32);
      Require(fits && !x.ragged_offsets, "'pieces' cannot take this '" + x.name + "'");
    }
  }
  Require(q.dtype == DType::kFloat16 || q.dtype == DType::kBFloat16, "'pieces' needs 16 bits");
  Require(q.dims[1] % k.dims[1] == 0 && q.bytes / 2 <= INT32_MAX, "'pieces' cannot take this 'q'");

  split_kv::Arguments a = {};
  a.batch = q.dims[0], a.heads = q.dims[1], a.queries = q.dims[2], a.k_size = q.dims[3];
  a.kv_heads = k.dims[1], a.v_size = v.dims[3], a.splits = *whole.splits;
  a.group = a.heads / a.kv_heads;
  // For a single row cuDNN would take a kernel that is slower on splits.
  a.rows = std::max(a.queries * a.group, 2);
  a.keys = k.dims[2] * (table ? table->dims[2] : 1);
  Require(!table == whole.page_size.has_value(), "'pieces' needs 'page_table' or 'page_size'");
  a.page_size = table ? k.dims[2] : *whole.page_size;
  Require(a.page_size > 0 && kTile % a.page_size == 0,
          "'pieces' needs a page size that divides 128");
  const int64_t pages = table ? k.dims[0] : k.dims[0] * k.dims[2] - a.page_size + 1;
  a.pool_pages = std::min<int64_t>(pages, INT32_MAX);
  a.page_bits = __builtin_ctz(a.page_size);
  const Band band = BandFor(whole, "pieces");
  a.left = band.left, a.right = band.right, a.bottom_right = whole.bottom_right;
  a.scale = whole.scale, a.soft_cap = whole.soft_cap.value_or(0);
  Require(a.pool_pages > 0 && a.pool_pages < INT32_MAX, "'pieces' cannot take this 'k'");
  Require(a.splits > 0 && int64_t{a.batch} * a.splits <= 65535, "'pieces' is out of range");
  Require(std::max(a.queries, a.keys) <= kMostTokens && a.heads <= 65535 &&
              std::max(a.k_size, a.v_size) <= kLargestHead,
          "the sizes are too large for 'pieces'");
  a.split_pages = Divided(a.keys, int64_t{a.splits} * kTile) * kTile / a.page_size;
  return a;
}

std::vector<Operation> SoftCap(double cap) {
  const auto step = [](std::string op, std::vector<std::string> args, std::string result,
                       std::optional<double> value = std::nullopt) {
    return Operation{op, args, result, DType::kFloat32, DType::kFloat32, value};
  };
  return {step("constant", {}, "inverse", 1 / cap), step("constant", {}, "cap", cap),
          step("mul", {"score", "inverse"}, "ratio"), step("tanh", {"ratio"}, "squashed"),
          step("mul", {"squashed", "cap"}, "capped")};
}

}  // namespace

Description DescribeSplits(const Description& whole) {
  const split_kv::Arguments a = Sizes(whole);
  const int64_t slots = a.batch * a.splits, rows = a.rows;
  const DType dtype = Find(whole, "q")->dtype;
  Description graph = {};
  graph.pass = Pass::kForward;
  graph.scale = whole.scale;
  if (whole.soft_cap) graph.score_program = SoftCap(*whole.soft_cap);
  graph.composite = graph.score_program.has_value();
  graph.outputs = {Contiguous("o", dtype, {slots, a.kv_heads, rows, a.v_size}),
                   Contiguous("stats", DType::kFloat32, {slots, a.kv_heads, rows, 1})};
  graph.inputs = {Contiguous("q", dtype, {slots, a.kv_heads, rows, a.k_size}),
                  Contiguous("q_lengths", DType::kInt32, {slots, 1, 1, 1}),
                  Contiguous("kv_lengths", DType::kInt32, {slots, 1, 1, 1})};
  graph.inputs.push_back(Contiguous("page_table", DType::kInt32, {slots, 1, a.split_pages, 1}));
  for (Tensor pool : {*Find(whole, "k"), *Find(whole, "v")}) {
    pool.dims[0] = a.pool_pages, pool.dims[2] = a.page_size;
    if (whole.page_size) pool.strides[0] = pool.strides[2];
    graph.inputs.push_back(pool);
  }
  return graph;
}

SplitKv::SplitKv(const Description& whole, int device)
    : whole_(whole), graph_(DescribeSplits(whole)), sizes_(Sizes(whole)) {
  const Switches switches = {{"FMHA_FLOAT16", Find(whole, "q")->dtype == DType::kFloat16}};
  early_ = ComputeCapability(device) >= 90;
  split_ = OwnKernel("split_kv.cuh", switches, "fmha_split_cache", device);
  merge_ = OwnKernel("split_kv.cuh", switches, "fmha_merge_splits", device);
  for (const auto* list : {&graph_.inputs, &graph_.outputs}) {
    for (const Tensor& tensor : *list) {
      places_.push_back(IsKeySide(tensor) ? -1 : scratch_bytes_);
      if (!IsKeySide(tensor)) scratch_bytes_ += Divided(tensor.bytes, kAlignment) * kAlignment;
    }
  }
}

std::vector<void*> SplitKv::GraphBuffers(const std::vector<void*>& buffers, void* scratch) const {
  std::vector<void*> own;
  for (const int64_t place : places_) {
    own.push_back(place < 0 ? Buffer(whole_, buffers, graph_.inputs[own.size()].name)
                            : static_cast<char*>(scratch) + place);
  }
  return own;
}

split_kv::Arguments SplitKv::Bind(const std::vector<void*>& buffers,
                                  const std::vector<void*>& graph_buffers) const {
  split_kv::Arguments a = sizes_;
  const auto given = [&](auto*& pointer, const char* name) {
    pointer = static_cast<std::decay_t<decltype(pointer)>>(Buffer(whole_, buffers, name));
  };
  const auto own = [&](auto*& pointer, const char* name) {
    pointer = static_cast<std::decay_t<decltype(pointer)>>(Buffer(graph_, graph_buffers, name));
  };
  given(a.q, "q"), given(a.k, "k"), given(a.v, "v"), given(a.o, "o"), given(a.stats, "stats");
  given(a.q_lengths, "q_lengths"), given(a.kv_lengths, "kv_lengths");
  given(a.first_keys, "first_keys"), given(a.page_table, "page_table");
  own(a.split_q, "q"), own(a.split_o, "o"), own(a.split_stats, "stats");
  own(a.split_rows, "q_lengths"), own(a.split_keys, "kv_lengths"), own(a.split_table, "page_table");
  return a;
}

void SplitKv::Split(split_kv::Arguments a, CUstream stream, bool capturing) const {
  const int64_t query_loads = int64_t{a.queries} * a.heads * a.k_size / 8;
  const int64_t work = std::max<int64_t>(query_loads, a.split_pages);
  void* arguments[] = {&a};
  const unsigned blocks = std::min(Divided(work, kSplitThreads), kMostSplitBlocks);
  const bool early = early_ && !capturing;
  Launch(split_, {{unsigned(a.batch * a.splits), blocks}, {kSplitThreads}, 0, early}, stream,
         arguments);
}

void SplitKv::Merge(split_kv::Arguments a, CUstream stream, bool capturing) const {
  void* arguments[] = {&a};
  const int64_t rows = int64_t{a.batch} * a.queries * a.heads;
  const unsigned warps = std::clamp<int64_t>(kMergeWarps / rows, 2, 32);
  const unsigned shared_bytes = warps * (kLargestHead + 2) * sizeof(float);
  const bool early = early_ && !capturing;
  Launch(merge_,
         {{unsigned(a.batch * a.queries), unsigned(a.heads)}, {32, warps}, shared_bytes, early},
         stream, arguments);
}

}  // namespace fmha::cudnn
