#include "libraries.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "symbols.h"

// cudnn-frontend resolves every cuDNN function through this handle.
namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;
}

namespace fmha {
namespace {

void* Open(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

std::string PathOf(void* symbol) {
  Dl_info info;
  return dladdr(symbol, &info) ? info.dli_fname : "";
}

std::string CudaMajor(void* cudnn) {
  return std::to_string(FMHA_FIND(cudnn, cudnnGetCudartVersion)() / 1000);
}

void* Nvrtc() { return Open("libnvrtc.so." + CudaMajor(CudnnLibrary())); }

CUmodule Compile(const char* source, int device) {
  const int sm = ComputeCapability(device);
  // The suffix permits Hopper's own matrix instructions.
  const std::string architecture =
      "--gpu-architecture=sm_" + std::to_string(sm) + (sm == 90 ? "a" : "");

  // Machine code, since the driver may be too old for this NVRTC's PTX.
  void* const nvrtc = Nvrtc();
  const char* const option = architecture.c_str();
  nvrtcProgram program;
  size_t bytes;
  FMHA_CALL(nvrtc, nvrtcCreateProgram, &program, source, "fmha", 0, nullptr, nullptr);
  FMHA_CALL(nvrtc, nvrtcCompileProgram, program, 1, &option);
  FMHA_CALL(nvrtc, nvrtcGetCUBINSize, program, &bytes);
  std::vector<char> binary(bytes);
  FMHA_CALL(nvrtc, nvrtcGetCUBIN, program, binary.data());
  FMHA_CALL(nvrtc, nvrtcDestroyProgram, &program);

  CUmodule module;
  FMHA_CALL(Driver(), cuModuleLoadData, &module, binary.data());
  return module;
}

struct HandlePool {
  std::mutex mutex;
  std::map<int, std::vector<cudnnHandle_t>> idle;
};

// Never destroyed: at exit the driver may be gone already.
HandlePool& Pool() {
  static HandlePool& pool = *new HandlePool;
  return pool;
}

}  // namespace

void* Driver() {
  static void* const library = Open("libcuda.so.1");
  return library;
}

void* Symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("missing symbol ") + name);
  return symbol;
}

void Check(const char* function, int status) {
  if (status != 0) {
    throw std::runtime_error(std::string(function) + " failed with status " +
                             std::to_string(status));
  }
}

void* CudnnLibrary() {
  static void* const library = [] {
    void* cudnn = Open("libcudnn.so.9");
    // Left alone, the frontend prefers a CUDA 12 runtime whichever one cuDNN was built for.
    setenv("CUDNN_FRONTEND_CUDART_LIB_NAME", ("libcudart.so." + CudaMajor(cudnn)).c_str(),
           /*overwrite=*/0);
    return cudnn_frontend::cudnn_dlhandle = cudnn;
  }();
  return library;
}

int64_t CudnnVersion() { return FMHA_FIND(CudnnLibrary(), cudnnGetVersion)(); }

std::string CudnnPath() { return PathOf(Symbol(CudnnLibrary(), "cudnnGetVersion")); }

std::string NvrtcPath() { return PathOf(Symbol(Nvrtc(), "nvrtcVersion")); }

int ComputeCapability(int device) {
  CUdevice handle;
  int major, minor;
  FMHA_CALL(Driver(), cuDeviceGet, &handle, device);
  FMHA_CALL(Driver(), cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            handle);
  FMHA_CALL(Driver(), cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            handle);
  return 10 * major + minor;
}

CUfunction Kernel(const std::string& source, const char* name, int device, int shared_bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, CUmodule> modules;
  const DeviceScope scope(device);
  const std::lock_guard lock(mutex);
  CUmodule& module = modules[{device, source}];
  if (!module) module = Compile(source.c_str(), device);
  CUfunction kernel;
  FMHA_CALL(Driver(), cuModuleGetFunction, &kernel, module, name);
  if (shared_bytes) {
    FMHA_CALL(Driver(), cuFuncSetAttribute, kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              shared_bytes);
  }
  return kernel;
}

bool IsCapturing(CUstream stream) {
  static const auto is_capturing = FMHA_FIND(Driver(), cuStreamIsCapturing);
  CUstreamCaptureStatus status;
  Check("cuStreamIsCapturing", is_capturing(stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Launch(CUfunction kernel, const Grid& grid, CUstream stream, void** arguments) {
  static const auto launch = FMHA_FIND(Driver(), cuLaunchKernelEx);
  CUlaunchAttribute overlap = {};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {
      grid.blocks_x,     grid.blocks_y, 1,        grid.threads_x, grid.threads_y, 1,
      grid.shared_bytes, stream,        &overlap, grid.early};
  Check("cuLaunchKernelEx", launch(&config, kernel, arguments, nullptr));
}

void FillAsync(void* data, unsigned char value, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  FMHA_CALL(Driver(), cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(data), value, bytes, stream);
}

void CopyToHost(void* host, const void* data, size_t bytes, CUstream stream) {
  FMHA_CALL(Driver(), cuMemcpyDtoHAsync, host, reinterpret_cast<CUdeviceptr>(data), bytes, stream);
  FMHA_CALL(Driver(), cuStreamSynchronize, stream);
}

DeviceScope::DeviceScope(int device) {
  CUcontext context;
  FMHA_CALL(Driver(), cuDeviceGet, &device_, device);
  FMHA_CALL(Driver(), cuDevicePrimaryCtxRetain, &context, device_);
  FMHA_CALL(Driver(), cuCtxPushCurrent, context);
  FMHA_CALL(Driver(), cuThreadExchangeStreamCaptureMode, &capture_mode_);
}

DeviceScope::~DeviceScope() {
  CUcontext context;
  FMHA_FIND(Driver(), cuThreadExchangeStreamCaptureMode)(&capture_mode_);
  FMHA_FIND(Driver(), cuCtxPopCurrent)(&context);
  FMHA_FIND(Driver(), cuDevicePrimaryCtxRelease)(device_);
}

HandleLease::HandleLease(int device, CUstream stream) : device_(device) {
  {
    const std::lock_guard lock(Pool().mutex);
    if (std::vector<cudnnHandle_t>& idle = Pool().idle[device]; !idle.empty()) {
      handle_ = idle.back();
      idle.pop_back();
    }
  }
  if (!handle_) {
    const DeviceScope scope(device);
    FMHA_CALL(CudnnLibrary(), cudnnCreate, &handle_);
  }
  static const auto set_stream = FMHA_FIND(CudnnLibrary(), cudnnSetStream);
  Check("cudnnSetStream", set_stream(handle_, stream));
}

HandleLease::~HandleLease() {
  const std::lock_guard lock(Pool().mutex);
  Pool().idle[device_].push_back(handle_);
}

}  // namespace fmha
