// What the handlers need from either version of the description.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <vector>

namespace fmha {

enum class Pass { kForward, kBackward };

struct DeviceBuffer {
  void* data;
  int64_t bytes;
};

// The device buffers of one custom call.
struct Buffers {
  std::vector<DeviceBuffer> inputs, results;
};

// One description, loaded on one device.
class Executable {
 public:
  virtual ~Executable() = default;

  virtual Pass pass() const = 0;

  // Enqueues the work, or throws std::invalid_argument if the buffers are not the described ones.
  // It never builds, loads, frees or synchronises. Each of those waits for all streams of the
  // device, and one of them may hold a collective that waits for this call on a peer.
  virtual void Run(CUstream stream, const Buffers& buffers) const = 0;
};

}  // namespace fmha
