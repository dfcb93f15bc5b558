// What the extension asks of the CUDA driver.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace fmha {

// As 10 * major + minor, so 90 is Hopper.
int ComputeCapability(int device);

// Loads the cubin once for each device. It stays loaded, since unloading waits for the device.
// `shared_bytes` is the dynamic shared memory that a launch may ask for.
CUfunction LoadKernel(std::string_view cubin, const std::string& name, int device,
                      int shared_bytes);

struct Extent {
  unsigned x, y = 1, z = 1;
};

struct Grid {
  Extent blocks, threads;
  unsigned shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start before the one ahead of it ends, and must
  // wait for its inputs itself. It needs compute capability 90, and a stream that is not being
  // captured: not every kind of CUDA graph takes such an edge, and a graph has short gaps anyway.
  bool early = false;
  Extent cluster = {1};
};
void Launch(CUfunction kernel, const Grid& grid, CUstream stream, void** arguments);

// An array as a TMA tensor map describes it. Axes go from the innermost, which has no stride.
struct TensorLayout {
  uint32_t element_bytes, swizzle_bytes;
  std::vector<uint64_t> dims, stride_bytes;
  std::vector<uint32_t> box;
};
void EncodeTensorMap(CUtensorMap* map, const TensorLayout& layout, void* data);

bool IsCapturing(CUstream stream);

// Captures what `enqueue` gives to a stream, and discards it. Nothing runs and no buffer is
// touched, but whatever a library loads at its first launch is loaded.
void Rehearse(int device, const std::function<void(CUstream)>& enqueue);

void FillAsync(void* data, unsigned char value, size_t bytes, CUstream stream);

// Makes a device current on this thread, and permits calls that a stream capture would forbid.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUdevice device_;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace fmha
