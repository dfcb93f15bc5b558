#include "launch/description.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "common/fields.h"

namespace fmha::launch {
namespace {

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();

// zlib's CRC-32. The driver takes a binary without its size, and may crash on a damaged one.
uint32_t Checksum(std::string_view data) {
  static const std::array<uint32_t, 256> table = [] {
    std::array<uint32_t, 256> entries;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t x = byte;
      for (int bit = 0; bit < 8; ++bit) x = x >> 1 ^ (x & 1 ? 0xEDB88320 : 0);
      entries[byte] = x;
    }
    return entries;
  }();
  uint32_t sum = ~0u;
  for (const unsigned char byte : data) sum = sum >> 8 ^ table[(sum ^ byte) & 0xFF];
  return ~sum;
}

int64_t Integer(Fields& fields, const std::string& name, int64_t least, int64_t most) {
  const auto value = fields.Required<int64_t>(name);
  Require(least <= value && value <= most, "'" + name + "' is out of range");
  return value;
}

template <typename T>
std::vector<T> Integers(Fields& fields, const std::string& name, int64_t least, int64_t most) {
  const auto values = fields.Required<std::vector<int64_t>>(name);
  for (const int64_t value : values) {
    Require(least <= value && value <= most, "'" + name + "' is out of range");
  }
  return {values.begin(), values.end()};
}

Extent ParseExtent(Fields& fields, const std::string& name, int64_t most) {
  const auto sizes = Integers<unsigned>(fields, name, 1, most);
  Require(sizes.size() == 3, "'" + name + "' needs three sizes");
  return {sizes[0], sizes[1], sizes[2]};
}

// `room` is what the buffer holds from the map's offset on.
TensorLayout ParseLayout(Fields& fields, int64_t room) {
  TensorLayout layout;
  layout.element_bytes = Integer(fields, "element_bytes", 1, 4);
  layout.swizzle_bytes = Integer(fields, "swizzle_bytes", 0, 128);
  layout.dims = Integers<uint64_t>(fields, "dims", 1, int64_t{1} << 32);
  layout.stride_bytes = Integers<uint64_t>(fields, "strides", 0, (int64_t{1} << 40) - 1);
  layout.box = Integers<uint32_t>(fields, "box", 1, 256);
  const size_t rank = layout.dims.size();
  Require(layout.element_bytes != 3, "'element_bytes' must be 1, 2 or 4");
  Require(layout.swizzle_bytes % 32 == 0 && layout.swizzle_bytes != 96,
          "'swizzle_bytes' must be 0, 32, 64 or 128");
  Require(
      rank >= 2 && rank <= 5 && layout.box.size() == rank && layout.stride_bytes.size() == rank - 1,
      "a tensor map needs 2 to 5 'dims', as many in its 'box', and one fewer 'strides'");
  __int128_t span = layout.dims[0] * layout.element_bytes;
  for (size_t axis = 1; axis < rank; ++axis) {
    Require(layout.stride_bytes[axis - 1] % 16 == 0, "'strides' must be multiples of 16");
    span += static_cast<__int128_t>(layout.dims[axis] - 1) * layout.stride_bytes[axis - 1];
  }
  Require(span <= room, "a tensor map reaches past its buffer");
  return layout;
}

// Appends a member to the kernel's struct of arguments, and returns its byte offset.
size_t AddMember(KernelLaunch& launch, size_t bytes) {
  const size_t place = (launch.arguments.size() + bytes - 1) / bytes * bytes;
  Require(place + bytes <= kMostArgumentBytes, "'" + launch.kernel + "' has too many arguments");
  launch.arguments.resize(place + bytes);
  launch.places.push_back(place);
  return place;
}

template <typename T>
void AddScalar(KernelLaunch& launch, T value) {
  const size_t place = AddMember(launch, sizeof(T));
  std::memcpy(&launch.arguments[place], &value, sizeof(T));
}

void AddBinding(KernelLaunch& launch, Fields& fields, bool is_map,
                const std::vector<int64_t>& buffer_bytes) {
  Binding binding;
  binding.place = AddMember(launch, is_map ? sizeof(CUtensorMap) : sizeof(void*));
  binding.buffer = Integer(fields, "buffer", 0, int64_t(buffer_bytes.size()) - 1);
  binding.offset = Integer(fields, "offset", 0, buffer_bytes[binding.buffer]);
  if (is_map) binding.layout = ParseLayout(fields, buffer_bytes[binding.buffer] - binding.offset);
  launch.bindings.push_back(std::move(binding));
}

void AddArgument(KernelLaunch& launch, const Json& json, const std::vector<int64_t>& buffer_bytes) {
  Fields fields(json, "an argument");
  const auto type = fields.Required<std::string>("type");
  if (type == "int32") {
    AddScalar(launch, fields.Required<int32_t>("value"));
  } else if (type == "int64") {
    AddScalar(launch, fields.Required<int64_t>("value"));
  } else if (type == "float32") {
    const auto value = fields.Required<double>("value");
    Require(std::abs(value) <= std::numeric_limits<float>::max(), "'value' is out of range");
    AddScalar(launch, static_cast<float>(value));
  } else {
    Require(type == "pointer" || type == "tensor_map", "unknown argument type '" + type + "'");
    AddBinding(launch, fields, type == "tensor_map", buffer_bytes);
  }
  fields.RefuseUnread();
}

KernelLaunch ParseLaunch(const Json& json, const std::vector<int64_t>& buffer_bytes) {
  Fields fields(json, "a launch");
  KernelLaunch launch;
  launch.kernel = fields.Required<std::string>("kernel");
  launch.grid.blocks = ParseExtent(fields, "grid", kMaxInt32);
  launch.grid.threads = ParseExtent(fields, "block", 1024);
  launch.grid.cluster = ParseExtent(fields, "cluster", 16);
  launch.grid.shared_bytes = Integer(fields, "shared_bytes", 0, kMaxInt32);
  for (const Json& argument : fields.Required<Json::array_t>("arguments")) {
    AddArgument(launch, argument, buffer_bytes);
  }
  fields.RefuseUnread();
  return launch;
}

}  // namespace

Description ParseDescription(std::string_view text, std::string_view cubin, int sm) {
  const Json json = ParseJson(text);
  Fields fields(json, "the description");
  Description description;
  description.pass = ReadHeading(fields, kVersion);
  description.sm = Integer(fields, "sm", 1, kMaxInt32);
  const auto checksum = fields.Required<uint32_t>("checksum");
  const auto sizes = [&](const char* name) {
    return Integers<int64_t>(fields, name, 0, std::numeric_limits<int64_t>::max());
  };
  description.buffer_bytes = sizes("input_bytes");
  description.inputs = description.buffer_bytes.size();
  for (const int64_t bytes : sizes("result_bytes")) description.buffer_bytes.push_back(bytes);
  for (const Json& launch : fields.Required<Json::array_t>("launches")) {
    description.launches.push_back(ParseLaunch(launch, description.buffer_bytes));
  }
  fields.RefuseUnread();

  Require(!cubin.empty(), "the call has no 'cubin'");
  Require(Checksum(cubin) == checksum, "the call's 'cubin' does not match its 'checksum'");
  if (description.sm != sm) {
    throw std::invalid_argument("the program holds kernels for SM" +
                                std::to_string(description.sm) + ", but this GPU is SM" +
                                std::to_string(sm) + ". Export it again on this kind of GPU.");
  }
  return description;
}

}  // namespace fmha::launch
