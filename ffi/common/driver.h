// cuDNN and the CUDA driver, opened at run time so that the module links no CUDA library.
#pragma once

#include <cuda.h>
#include <cudnn.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace fmha {

// Opens cuDNN on first use, and throws if that fails. Once JAX has started its GPU backend this
// finds JAX's copy.
void* CudnnLibrary();
int64_t CudnnVersion();
std::string CudnnPath();

// Returns the path of the NVRTC that cuDNN compiles its kernels with; throws if it is unusable.
std::string NvrtcPath();

// 90 is Hopper.
int ComputeCapability(int device);

// Compiles CUDA C++ with that NVRTC, once for each device. It stays loaded for the process's life.
// `shared_bytes` is the dynamic shared memory that a launch may ask for, if that is over 48 kB.
CUfunction Kernel(const std::string& source, const char* name, int device, int shared_bytes = 0);

bool IsCapturing(CUstream stream);

struct Grid {
  unsigned blocks_x, blocks_y, threads_x, threads_y = 1, shared_bytes = 0;
  // The kernel may then start before the one ahead of it ends, and must wait for that itself. It
  // needs compute capability 90, and a stream that is not being captured: not every kind of CUDA
  // graph takes such an edge, and a graph has short gaps anyway.
  bool early = false;
};
void Launch(CUfunction kernel, const Grid& grid, CUstream stream, void** arguments);

void FillAsync(void* data, unsigned char value, size_t bytes, CUstream stream);

// Waits for the stream, so it cannot be captured.
void CopyToHost(void* host, const void* data, size_t bytes, CUstream stream);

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

// The sole use of a cuDNN handle, which serves one thread at a time. Handles are pooled by device.
class HandleLease {
 public:
  HandleLease(int device, CUstream stream);
  ~HandleLease();
  HandleLease(const HandleLease&) = delete;
  HandleLease& operator=(const HandleLease&) = delete;

  cudnnHandle_t get() const { return handle_; }

 private:
  int device_;
  cudnnHandle_t handle_ = nullptr;
};

}  // namespace fmha
