// cuDNN itself, opened at run time, and its handles.
#pragma once

#include <cuda.h>
#include <cudnn.h>

#include <cstdint>
#include <string>

namespace fmha::cudnn {

// Opens cuDNN on first use, and throws if that fails. Once JAX has started its GPU backend this
// finds JAX's copy.
void* CudnnLibrary();
int64_t CudnnVersion();
std::string CudnnPath();
// The major version of the CUDA that cuDNN was built for.
int CudnnCuda();

// Creating a handle may wait for the device. Builds therefore take as many as they need, whereas
// all runs on a device take turns at one, which the first rehearsal creates.
enum class HandleUse { kBuilding, kRunning };

// Borrows a cuDNN handle for exclusive use, since a handle serves one thread at a time.
class HandleLease {
 public:
  HandleLease(int device, HandleUse use, CUstream stream);
  ~HandleLease();
  HandleLease(const HandleLease&) = delete;
  HandleLease& operator=(const HandleLease&) = delete;

  cudnnHandle_t get() const { return handle_; }

 private:
  void Return();

  struct Pool;
  Pool& pool_;
  cudnnHandle_t handle_ = nullptr;
};

}  // namespace fmha::cudnn
