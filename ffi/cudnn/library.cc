#include "cudnn/library.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <vector>

#include "common/driver.h"
#include "common/symbols.h"

// cudnn-frontend resolves every cuDNN function through this handle.
namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;
}

namespace fmha::cudnn {

void* CudnnLibrary() {
  static void* const library = cudnn_frontend::cudnn_dlhandle = Open("libcudnn.so.9");
  return library;
}

int64_t CudnnVersion() { return FMHA_FIND(CudnnLibrary(), cudnnGetVersion)(); }

std::string CudnnPath() { return PathOf(Symbol(CudnnLibrary(), "cudnnGetVersion")); }

int CudnnCuda() { return FMHA_FIND(CudnnLibrary(), cudnnGetCudartVersion)() / 1000; }

struct HandleLease::Pool {
  std::mutex mutex;
  std::condition_variable returned;
  std::vector<cudnnHandle_t> idle;
  bool has_any = false;

  static Pool& Of(int device, HandleUse use) {
    static std::mutex mutex;
    // Never destroyed: at exit the driver may be gone already.
    static auto& pools = *new std::map<std::pair<int, HandleUse>, Pool>;
    const std::lock_guard lock(mutex);
    return pools[{device, use}];
  }
};

HandleLease::HandleLease(int device, HandleUse use, CUstream stream)
    : pool_(Pool::Of(device, use)) {
  static const auto set_stream = FMHA_FIND(CudnnLibrary(), cudnnSetStream);
  {
    std::unique_lock lock(pool_.mutex);
    if (use == HandleUse::kRunning && pool_.has_any) {
      pool_.returned.wait(lock, [&] { return !pool_.idle.empty(); });
    }
    if (pool_.idle.empty()) {
      const DeviceScope scope(device);
      FMHA_CALL(CudnnLibrary(), cudnnCreate, &handle_);
      pool_.has_any = true;
    } else {
      handle_ = pool_.idle.back();
      pool_.idle.pop_back();
    }
  }
  const cudnnStatus_t status = set_stream(handle_, stream);
  if (status != CUDNN_STATUS_SUCCESS) Return();
  Check("cudnnSetStream", status);
}

HandleLease::~HandleLease() { Return(); }

void HandleLease::Return() {
  const std::lock_guard lock(pool_.mutex);
  pool_.idle.push_back(handle_);
  pool_.returned.notify_one();
}

}  // namespace fmha::cudnn
