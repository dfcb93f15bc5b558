#include "cudnn/description.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "common/fields.h"

namespace fmha::cudnn {
namespace {

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxInt64 = std::numeric_limits<int64_t>::max();

struct Format {
  const char* name;
  DType dtype;
  int64_t bytes;
};
constexpr Format kFormats[] = {
    {"bool", DType::kBool, 1},          {"int32", DType::kInt32, 4},
    {"int64", DType::kInt64, 8},        {"float16", DType::kFloat16, 2},
    {"bfloat16", DType::kBFloat16, 2},  {"float32", DType::kFloat32, 4},
    {"float8_e4m3fn", DType::kE4M3, 1},
};

DType ParseDType(const std::string& name) {
  const auto* format = std::find_if(std::begin(kFormats), std::end(kFormats),
                                    [&](const Format& x) { return x.name == name; });
  Require(format != std::end(kFormats), "unknown dtype '" + name + "'");
  return format->dtype;
}

int64_t SpanBytes(const std::vector<int64_t>& dims, const Tensor& tensor) {
  const auto matches = [&](const Format& format) { return format.dtype == tensor.dtype; };
  const int64_t item_bytes = std::find_if(std::begin(kFormats), std::end(kFormats), matches)->bytes;
  __int128_t last = 0;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    last += static_cast<__int128_t>(dims[axis] - 1) * tensor.strides[axis];
  }
  Require((last + 1) * item_bytes <= kMaxInt64, "'" + tensor.name + "' is too large");
  return static_cast<int64_t>(last + 1) * item_bytes;
}

Tensor ParseTensor(const Json& json, const Description& description) {
  Fields fields(json, "a tensor");
  Tensor tensor;
  tensor.name = fields.Required<std::string>("name");
  tensor.dtype = ParseDType(fields.Required<std::string>("dtype"));
  tensor.dims = fields.Required<std::vector<int64_t>>("dims");
  tensor.strides = fields.Required<std::vector<int64_t>>("strides");
  tensor.ragged_offsets = fields.Optional<std::string>("ragged_offsets");
  fields.RefuseUnread();

  Require(tensor.dims.size() == 4 && tensor.strides.size() == 4,
          "'" + tensor.name + "' needs four dims and four strides");
  for (size_t axis = 0; axis < 4; ++axis) {
    Require(tensor.dims[axis] > 0 && tensor.dims[axis] <= kMaxInt32 && tensor.strides[axis] >= 0,
            "'" + tensor.name + "' needs positive 32-bit dims and no negative stride");
  }

  std::vector<int64_t> extent = tensor.dims;
  if (tensor.ragged_offsets) {
    const auto total = IsKeySide(tensor) ? description.total_keys : description.total_queries;
    Require(total > 0 && total <= kMaxInt32,
            "ragged '" + tensor.name + "' needs total_queries and total_keys");
    extent[0] = 1;
    extent[2] = *total;
  }
  tensor.bytes = SpanBytes(extent, tensor);
  return tensor;
}

// JSON has no numbers for the infinities and NaN.
double ParseConstant(const Json& json, DType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static const std::map<std::string, double> kNamed = {
      {"inf", kInfinity}, {"-inf", -kInfinity}, {"nan", std::numeric_limits<double>::quiet_NaN()}};
  if (dtype == DType::kFloat32 && json.is_string() && kNamed.count(json.get<std::string>())) {
    return kNamed.at(json.get<std::string>());
  }
  Require(json.is_number(), "a constant's 'value' must be a number");
  const double value = json.get<double>();
  Require(dtype == DType::kFloat32
              ? std::abs(value) <= std::numeric_limits<float>::max()
              : dtype == DType::kInt32 && value >= -kMaxInt32 - 1 && value <= kMaxInt32,
          "a constant must fit its dtype, float32 or int32");
  return value;
}

Operation ParseOperation(const Json& json) {
  Fields fields(json, "an operation");
  Operation operation;
  operation.op = fields.Required<std::string>("op");
  operation.args = fields.Required<std::vector<std::string>>("args");
  operation.result = fields.Required<std::string>("result");
  const auto dtype = fields.Or<std::string>("dtype", "float32");
  operation.dtype = ParseDType(dtype);
  operation.compute = ParseDType(fields.Or("compute", dtype));
  if (operation.op == "constant") {
    operation.value = ParseConstant(fields.Required<Json>("value"), operation.dtype);
  }
  fields.RefuseUnread();
  return operation;
}

std::optional<std::vector<Operation>> ParseProgram(Fields& fields, const std::string& name) {
  const auto list = fields.Optional<Json::array_t>(name);
  if (!list) return std::nullopt;
  std::vector<Operation> program;
  for (const Json& operation : *list) program.push_back(ParseOperation(operation));
  return program;
}

// cuDNN does not compare all shapes with each other, and would run past the smaller buffer.
void CheckShapes(const Description& description) {
  std::map<std::string, const Tensor*> tensors;
  for (const auto* list : {&description.inputs, &description.outputs}) {
    for (const Tensor& tensor : *list) {
      Require(tensors.emplace(tensor.name, &tensor).second, "'" + tensor.name + "' appears twice");
    }
  }
  for (const char* name : {"q", "k", "v"}) {
    Require(tensors.count(name), std::string("tensor '") + name + "' is missing");
  }
  const std::vector<int64_t>& q = tensors["q"]->dims;
  const int64_t batch = q[0], kv_heads = tensors["k"]->dims[1], keys = tensors["k"]->dims[2];
  const int64_t value_size = tensors["v"]->dims[3];
  // With a page table, k and v are pools of pages.
  const bool paged = tensors.count("page_table");
  const int64_t rows = paged ? tensors["k"]->dims[0] : batch;
  const int64_t table_size = paged ? tensors["page_table"]->dims[2] : 1;
  Require(table_size * keys <= kMaxInt32, "'page_table' spans too many keys");
  const std::vector<int64_t> k = {rows, kv_heads, keys, q[3]};
  const std::vector<int64_t> v = {rows, kv_heads, keys, value_size};
  const std::vector<int64_t> o = {batch, q[1], q[2], value_size};
  const std::vector<int64_t> scores = {batch, q[1], q[2], table_size * keys};
  std::map<std::string, std::vector<int64_t>> exact = {
      {"q", q},
      {"k", k},
      {"v", v},
      {"o", o},
      {"dq", q},
      {"dk", k},
      {"dv", v},
      {"do", o},
      {"stats", {batch, q[1], q[2], 1}},
      {"row_stats", {batch, q[1], q[2], 4}},
      {"q_lengths", {batch, 1, 1, 1}},
      {"kv_lengths", {batch, 1, 1, 1}},
      {"first_keys", {batch, 1, 1, 1}},
      {"page_table", {batch, 1, table_size, 1}},
  };
  for (const auto& [name, tensor] : tensors) {
    if (tensor->ragged_offsets) exact[*tensor->ragged_offsets] = {batch + 1, 1, 1, 1};
  }
  // This dbias holds partial sums, which need not broadcast. bias_gradient.cc checks its dims.
  if (description.only_dbias && tensors.count("dbias")) exact["dbias"] = tensors["dbias"]->dims;
  const auto broadcasts = [](int64_t dim, int64_t full) { return dim == 1 || dim == full; };
  for (const auto& [name, tensor] : tensors) {
    const std::vector<int64_t>& dims = tensor->dims;
    const bool fits = exact.count(name)
                          ? dims == exact[name]
                          : std::equal(dims.begin(), dims.end(), scores.begin(), broadcasts);
    Require(fits, "the dims of '" + name + "' do not match those of q, k and v");
  }
  for (const Tensor& tensor : description.outputs) {
    const bool whole_tokens = tensor.strides[2] == tensor.dims[1] * tensor.dims[3];
    Require(
        !description.fill_gaps || (tensor.ragged_offsets && whole_tokens),
        "'fill_gaps' needs ragged outputs with contiguous tokens, unlike '" + tensor.name + "'");
  }
}

// A tensor's index among the buffers of a call: the inputs, then the outputs.
std::optional<size_t> Position(const Description& description, std::string_view name) {
  size_t index = 0;
  for (const auto* list : {&description.inputs, &description.outputs}) {
    for (const Tensor& tensor : *list) {
      if (tensor.name == name) return index;
      ++index;
    }
  }
  return std::nullopt;
}

}  // namespace

Band BandFor(const Description& description, const std::string& field) {
  const int left = description.left_bound.value_or(INT32_MAX);
  const int right = description.right_bound.value_or(INT32_MAX);
  Require(left > 0 && right >= 0, "'" + field + "' needs a band that holds its diagonal");
  // cuDNN's left bound counts the diagonal too.
  return {std::min(left - 1, kMostTokens), std::min(right, kMostTokens)};
}

Tensor Contiguous(std::string name, DType dtype, std::vector<int64_t> dims) {
  const std::vector<int64_t> strides = {dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1};
  Tensor tensor = {std::move(name), dtype, dims, strides, std::nullopt, 0};
  tensor.bytes = SpanBytes(dims, tensor);
  return tensor;
}

bool IsContiguous(const Tensor& tensor) {
  return tensor.strides == Contiguous(tensor.name, tensor.dtype, tensor.dims).strides;
}

bool IsTokenMajor(const Tensor& tensor) {
  const int64_t size = tensor.dims[3], token = tensor.dims[1] * size;
  return tensor.strides == std::vector<int64_t>{tensor.dims[2] * token, size, token, 1};
}

const Tensor* Find(const Description& description, std::string_view name) {
  const std::optional<size_t> index = Position(description, name);
  if (!index) return nullptr;
  const size_t inputs = description.inputs.size();
  return *index < inputs ? &description.inputs[*index] : &description.outputs[*index - inputs];
}

void* Buffer(const Description& description, const std::vector<void*>& buffers,
             std::string_view name) {
  const std::optional<size_t> index = Position(description, name);
  return index ? buffers[*index] : nullptr;
}

bool IsKeySide(const Tensor& tensor) {
  static const std::set<std::string> kKeySide = {"k", "v", "dk", "dv"};
  return kKeySide.count(tensor.name);
}

Description ParseDescription(std::string_view text) {
  const Json json = ParseJson(text);
  Fields fields(json, "the description");
  Description description;
  description.pass = ReadHeading(fields, kVersion);
  description.scale = fields.Required<double>("scale");
  description.left_bound = fields.Optional<int32_t>("left_bound");
  description.right_bound = fields.Optional<int32_t>("right_bound");
  description.bottom_right = fields.Or("bottom_right", false);
  description.deterministic = fields.Or("deterministic", false);
  description.composite = fields.Or("composite", false);
  description.fill_gaps = fields.Or("fill_gaps", false);
  description.only_dbias = fields.Or("only_dbias", false);
  description.dropout_rate = fields.Optional<double>("dropout_rate");
  Require(description.dropout_rate.value_or(0) >= 0 && description.dropout_rate < 1,
          "'dropout_rate' must be at least 0 and below 1");
  description.splits = fields.Optional<int32_t>("pieces");
  description.soft_cap = fields.Optional<double>("soft_cap");
  description.page_size = fields.Optional<int32_t>("page_size");
  Require(description.splits || !(description.soft_cap || description.page_size),
          "'soft_cap' and 'page_size' need 'pieces'");
  Require(description.soft_cap.value_or(1) > 0, "'soft_cap' must be positive");
  description.total_queries = fields.Optional<int64_t>("total_queries");
  description.total_keys = fields.Optional<int64_t>("total_keys");
  description.score_program = ParseProgram(fields, "score_program");
  description.gradient_program = ParseProgram(fields, "gradient_program");
  Require(!description.gradient_program ||
              (description.score_program && description.pass == Pass::kBackward),
          "'gradient_program' needs the backward pass and a 'score_program'");
  for (const Json& tensor : fields.Required<Json::array_t>("inputs")) {
    description.inputs.push_back(ParseTensor(tensor, description));
  }
  for (const Json& tensor : fields.Required<Json::array_t>("outputs")) {
    description.outputs.push_back(ParseTensor(tensor, description));
  }
  fields.RefuseUnread();
  CheckShapes(description);
  return description;
}

}  // namespace fmha::cudnn
