#include "cudnn/stored_programs.h"

#include <array>
#include <stdexcept>
#include <string>

#include "common/fields.h"
#include "common/symbols.h"
#include "cudnn/executable.h"

namespace fmha::cudnn {
namespace {

using Bounds = std::array<int32_t, 2>;

Bounds CopyToHost(const DeviceBuffer& buffer, CUstream stream) {
  Bounds bounds;
  FMHA_CALL(Driver(), cuMemcpyDtoHAsync, bounds.data(), reinterpret_cast<CUdeviceptr>(buffer.data),
            sizeof(bounds), stream);
  FMHA_CALL(Driver(), cuStreamSynchronize, stream);
  return bounds;
}

std::string WithBounds(std::string_view description, const Bounds& bounds) {
  Json json = ParseJson(description);
  Require(json.is_object(), "the description must be an object");
  const auto field = [](int32_t bound) { return bound < 0 ? Json(nullptr) : Json(bound); };
  json["left_bound"] = field(bounds[0]);
  json["right_bound"] = field(bounds[1]);
  return json.dump();
}

}  // namespace

void RunWithBounds(std::string_view description, int device, CUstream stream, Buffers buffers) {
  if (buffers.inputs.empty() || buffers.inputs.back().bytes != sizeof(Bounds)) {
    throw std::invalid_argument("the last input must hold the two bounds as int32");
  }
  const Bounds bounds = CopyToHost(buffers.inputs.back(), stream);
  buffers.inputs.pop_back();
  Load(WithBounds(description, bounds), device, buffers)->Run(stream, buffers);
}

}  // namespace fmha::cudnn
