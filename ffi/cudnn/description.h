// Version 1 of the description: a call of cuDNN. docs/description.md is its reference.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/executable.h"
#include "common/require.h"

namespace fmha::cudnn {

inline constexpr int64_t kVersion = 1;

enum class DType { kBool, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kE4M3 };

struct Tensor {
  std::string name;
  DType dtype;
  std::vector<int64_t> dims;
  std::vector<int64_t> strides;
  std::optional<std::string> ragged_offsets;
  int64_t bytes;  // The span that cuDNN may touch.
};

// One pointwise operation on the scores. Its arguments name "score", inputs or earlier results.
struct Operation {
  std::string op;
  std::vector<std::string> args;
  std::string result;
  DType dtype;
  DType compute;
  std::optional<double> value;  // Set if `op` is "constant".
};

struct Description {
  Pass pass;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  double scale;
  std::optional<int32_t> left_bound;
  std::optional<int32_t> right_bound;
  bool bottom_right;
  bool deterministic;
  bool composite;
  bool fill_gaps;
  bool only_dbias;
  std::optional<double> dropout_rate;
  std::optional<int32_t> splits;  // Stored as "pieces".
  std::optional<int32_t> page_size;
  std::optional<double> soft_cap;
  std::optional<int64_t> total_queries;
  std::optional<int64_t> total_keys;
  std::optional<std::vector<Operation>> score_program;
  std::optional<std::vector<Operation>> gradient_program;
};

// The longest sequence that our own kernels take, so that two positions plus a bound fit 32 bits.
inline constexpr int kMostTokens = 1 << 29;

// A row at position p sees the keys from p - left to p + right.
struct Band {
  int left, right;
};

// The description's band as our own kernels take it, with `kMostTokens` for an open side. Throws
// std::invalid_argument unless the band holds its diagonal. `field` names the kernel in that error.
Band BandFor(const Description& description, const std::string& field);

Tensor Contiguous(std::string name, DType dtype, std::vector<int64_t> dims);
bool IsContiguous(const Tensor& tensor);
// Whether the tensor is contiguous in the order [B, T, N, D].
bool IsTokenMajor(const Tensor& tensor);

// Find and Buffer give null for an absent tensor. `buffers` holds the inputs, then the outputs.
const Tensor* Find(const Description& description, std::string_view name);
void* Buffer(const Description& description, const std::vector<void*>& buffers,
             std::string_view name);

// Whether the tensor is K, V or a gradient of those, whose token axis counts keys.
bool IsKeySide(const Tensor& tensor);

// Throws std::invalid_argument, naming the field, unless the text is a well-formed description.
Description ParseDescription(std::string_view text);

}  // namespace fmha::cudnn
