#include "common/driver.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "common/symbols.h"

namespace fmha {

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

CUfunction LoadKernel(std::string_view cubin, const std::string& name, int device,
                      int shared_bytes) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::pair<int, std::string>, CUmodule>;
  const DeviceScope scope(device);
  const std::lock_guard lock(mutex);
  // The key's copy of the cubin is aligned, and outlives the module's lazy loading.
  auto& [key, module] = *modules.try_emplace({device, std::string(cubin)}).first;
  if (!module) FMHA_CALL(Driver(), cuModuleLoadData, &module, key.second.data());

  CUfunction kernel;
  const CUresult status = FMHA_FIND(Driver(), cuModuleGetFunction)(&kernel, module, name.c_str());
  if (status == CUDA_ERROR_NOT_FOUND) {
    throw std::invalid_argument("the binary has no kernel '" + name + "'");
  }
  Check("cuModuleGetFunction", status);
  // Never lower the limit: other programs may launch this kernel with more shared memory.
  const auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  int allowed;
  FMHA_CALL(Driver(), cuFuncGetAttribute, &allowed, limit, kernel);
  if (allowed < shared_bytes &&
      FMHA_FIND(Driver(), cuFuncSetAttribute)(kernel, limit, shared_bytes) != CUDA_SUCCESS) {
    throw std::invalid_argument("this GPU cannot give '" + name + "' " +
                                std::to_string(shared_bytes) + " bytes of shared memory");
  }
  return kernel;
}

void Launch(CUfunction kernel, const Grid& grid, CUstream stream, void** arguments) {
  static const auto launch = FMHA_FIND(Driver(), cuLaunchKernelEx);
  const Extent &blocks = grid.blocks, &threads = grid.threads, &cluster = grid.cluster;
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (std::max({cluster.x, cluster.y, cluster.z}) > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  const CUlaunchConfig config = {blocks.x,  blocks.y,          blocks.z, threads.x,  threads.y,
                                 threads.z, grid.shared_bytes, stream,   attributes, count};
  Check("cuLaunchKernelEx", launch(&config, kernel, arguments, nullptr));
}

void EncodeTensorMap(CUtensorMap* map, const TensorLayout& layout, void* data) {
  static const auto encode = FMHA_FIND(Driver(), cuTensorMapEncodeTiled);
  // TMA only copies here, so any type of the element's size will do.
  const auto type = layout.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : layout.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const auto swizzle = layout.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : layout.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : layout.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  Check("cuTensorMapEncodeTiled",
        encode(map, type, layout.dims.size(), data, layout.dims.data(), layout.stride_bytes.data(),
               layout.box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

bool IsCapturing(CUstream stream) {
  static const auto is_capturing = FMHA_FIND(Driver(), cuStreamIsCapturing);
  CUstreamCaptureStatus status;
  Check("cuStreamIsCapturing", is_capturing(stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Rehearse(int device, const std::function<void(CUstream)>& enqueue) {
  static std::mutex mutex;
  // The streams are never destroyed, since a library may remember the last one that it was given.
  static auto& streams = *new std::map<int, CUstream>;
  const DeviceScope scope(device);
  const std::lock_guard lock(mutex);
  CUstream& stream = streams[device];
  if (!stream) FMHA_CALL(Driver(), cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  FMHA_CALL(Driver(), cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  const std::shared_ptr<CUstream_st> capture(stream, [](CUstream captured) {
    CUgraph graph = nullptr;
    FMHA_FIND(Driver(), cuStreamEndCapture)(captured, &graph);
    if (graph) FMHA_FIND(Driver(), cuGraphDestroy)(graph);
  });
  enqueue(stream);
}

void FillAsync(void* data, unsigned char value, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  FMHA_CALL(Driver(), cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(data), value, bytes, stream);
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

}  // namespace fmha
