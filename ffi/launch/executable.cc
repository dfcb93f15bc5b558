#include "launch/executable.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/driver.h"
#include "launch/description.h"

namespace fmha::launch {
namespace {

std::vector<char*> Addresses(const Description& description, const Buffers& buffers) {
  if (buffers.inputs.size() != description.inputs ||
      buffers.inputs.size() + buffers.results.size() != description.buffer_bytes.size()) {
    throw std::invalid_argument("the call's buffers are not the described ones");
  }
  std::vector<char*> addresses;
  for (const auto* list : {&buffers.inputs, &buffers.results}) {
    for (const DeviceBuffer& buffer : *list) {
      const int64_t needed = description.buffer_bytes[addresses.size()];
      if (buffer.bytes < needed) {
        throw std::invalid_argument(
            "the description gives buffer " + std::to_string(addresses.size()) + " " +
            std::to_string(needed) + " bytes, but it holds " + std::to_string(buffer.bytes));
      }
      addresses.push_back(static_cast<char*>(buffer.data));
    }
  }
  return addresses;
}

void Start(const KernelLaunch& launch, CUfunction kernel, const std::vector<char*>& addresses,
           CUstream stream) {
  // The driver reads as much as the kernel takes, whatever the description lists.
  alignas(CUtensorMap) char arguments[kMostArgumentBytes] = {};
  std::copy(launch.arguments.begin(), launch.arguments.end(), arguments);
  for (const Binding& binding : launch.bindings) {
    void* const address = addresses[binding.buffer] + binding.offset;
    char* const member = arguments + binding.place;
    if (binding.layout) {
      EncodeTensorMap(reinterpret_cast<CUtensorMap*>(member), *binding.layout, address);
    } else {
      std::memcpy(member, &address, sizeof(address));
    }
  }
  void* parameters[] = {arguments};
  Launch(kernel, launch.grid, stream, parameters);
}

class Launches : public Executable {
 public:
  Launches(std::string_view text, std::string_view cubin, int device)
      : description_(ParseDescription(text, cubin, ComputeCapability(device))) {
    for (const KernelLaunch& launch : description_.launches) {
      kernels_.push_back(LoadKernel(cubin, launch.kernel, device, launch.grid.shared_bytes));
    }
  }

  Pass pass() const override { return description_.pass; }

  void Run(CUstream stream, const Buffers& buffers) const override {
    const std::vector<char*> addresses = Addresses(description_, buffers);
    for (size_t i = 0; i < kernels_.size(); ++i) {
      Start(description_.launches[i], kernels_[i], addresses, stream);
    }
  }

 private:
  Description description_;
  std::vector<CUfunction> kernels_;
};

}  // namespace

std::unique_ptr<Executable> Load(std::string_view description, std::string_view cubin, int device) {
  return std::make_unique<Launches>(description, cubin, device);
}

}  // namespace fmha::launch
