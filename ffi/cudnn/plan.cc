#include "cudnn/plan.h"

#include <cstdlib>
#include <unordered_map>

#include "common/driver.h"
#include "common/lru_cache.h"
#include "common/symbols.h"
#include "cudnn/gaps.h"
#include "cudnn/graph.h"
#include "cudnn/library.h"

namespace fmha::cudnn {
namespace {

using Graph = fe::graph::Graph;

constexpr size_t kCacheCapacity = 512;

// Never destroyed: at exit the driver may be gone already.
LruCache<Plan>& Cache() {
  static auto& cache = *new LruCache<Plan>(kCacheCapacity);
  return cache;
}

// Left alone, the frontend prefers a CUDA 12 runtime whichever one cuDNN was built for. Only an
// environment variable can tell it otherwise, and child processes must not inherit the variable.
void OpenCudaRuntime() {
  static std::once_flag opened;
  std::call_once(opened, [] {
    static constexpr char kName[] = "CUDNN_FRONTEND_CUDART_LIB_NAME";
    if (std::getenv(kName)) return;
    const std::string library = "libcudart.so." + std::to_string(CudnnCuda());
    Open(library);
    setenv(kName, library.c_str(), /*overwrite=*/1);
    // The frontend keeps the library that its first look-up finds.
    fe::detail::get_cuda_symbol(fe::detail::CudaLibrary::CUDART, "cudaRuntimeGetVersion");
    unsetenv(kName);
  });
}

void RefuseIfBad(fe::error_t status) {
  if (status.is_bad()) throw Refusal(status.get_message());
}

void Describe(const Description& description, Graph& graph) {
  try {
    GraphBuilder(description.splits ? DescribeSplits(description) : description, graph).Build();
  } catch (const std::runtime_error& error) {
    // The frontend throws when none of its attention implementations fits.
    throw Refusal(error.what());
  }
  RefuseIfBad(graph.validate());
}

// The engine of each configuration that cuDNN suggests, best first.
std::vector<int64_t> SuggestedEngines(Graph& graph) {
  RefuseIfBad(graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  std::vector<int64_t> engines(graph.get_execution_plan_count());
  for (size_t index = 0; index < engines.size(); ++index) {
    std::unordered_map<fe::KnobType_t, int64_t> knobs;
    RefuseIfBad(graph.get_engine_and_knobs_at_index(index, engines[index], knobs));
  }
  return engines;
}

void AddOwnKernels(Plan& plan, int device) {
  if (plan.description.fill_gaps) plan.gap_kernel = GapKernel(device);
  if (!plan.description.splits) return;
  plan.workspace_bytes += plan.split_kv.emplace(plan.description, device).scratch_bytes();
}

void RefuseBadBiasGradient(const Description& description, int compute_capability) {
  CheckBiasGradient(description);
  if (compute_capability != 90) throw Refusal("'only_dbias' needs a Hopper GPU");
}

Plan PlanBiasGradient(Description description, int device) {
  RefuseBadBiasGradient(description, ComputeCapability(device));
  Plan plan = {std::move(description), kNoEngine, 0, nullptr};
  plan.bias_gradient = std::make_unique<BiasGradient>(plan.description, device);
  return plan;
}

Plan BuildPlan(std::string_view text, int device) {
  Description description = ParseDescription(text);
  if (description.only_dbias) return PlanBiasGradient(std::move(description), device);
  const DeviceScope scope(device);
  OpenCudaRuntime();
  const HandleLease handle(device, HandleUse::kBuilding, /*stream=*/nullptr);
  auto graph = std::make_shared<Graph>();
  Describe(description, *graph);
  RefuseIfBad(graph->build_operation_graph(handle.get()));

  std::string first_failure;
  const std::vector<int64_t> engines = SuggestedEngines(*graph);
  for (size_t index = 0; index < engines.size(); ++index) {
    fe::error_t status = graph->build_plan_at_index(index);
    if (status.is_good()) {
      int64_t workspace_bytes = 0;
      RefuseIfBad(graph->get_workspace_size(workspace_bytes));
      Plan plan = {std::move(description), engines[index], workspace_bytes, std::move(graph)};
      AddOwnKernels(plan, device);
      return plan;
    }
    if (first_failure.empty()) first_failure = status.get_message();
  }
  throw Refusal("no engine compiles: " + first_failure);
}

void RunGraph(const Plan& plan, int device, CUstream stream, const std::vector<void*>& buffers,
              void* workspace) {
  std::unordered_map<int64_t, void*> pointers;
  int64_t uid = kFirstUid;
  for (void* buffer : buffers) pointers[uid++] = buffer;
  const HandleLease handle(device, HandleUse::kRunning, stream);
  fe::error_t status = plan.graph->execute(handle.get(), pointers, workspace);
  if (status.is_bad()) throw std::runtime_error("cuDNN failed: " + status.get_message());
}

void RunInSplits(const Plan& plan, int device, CUstream stream, const std::vector<void*>& buffers,
                 void* scratch) {
  const std::vector<void*> own = plan.split_kv->GraphBuffers(buffers, scratch);
  void* const workspace = static_cast<char*>(scratch) + plan.split_kv->scratch_bytes();
  const split_kv::Arguments arguments = plan.split_kv->Bind(buffers, own);
  const bool capturing = IsCapturing(stream);
  plan.split_kv->Split(arguments, stream, capturing);
  RunGraph(plan, device, stream, own, workspace);
  plan.split_kv->Merge(arguments, stream, capturing);
}

}  // namespace

std::shared_ptr<const Plan> GetPlan(std::string_view description, int device) {
  const std::string key = std::to_string(device).append(":").append(description);
  return Cache().GetOrBuild(key, [&] { return BuildPlan(description, device); });
}

int64_t CheckSupport(std::string_view text, const std::string& device_json) {
  const Description description = ParseDescription(text);
  CudnnLibrary();
  auto properties = std::make_shared<fe::DeviceProperties>();
  RefuseIfBad(properties->deserialize({device_json.begin(), device_json.end()}));
  const auto device = nlohmann::json::parse(device_json);
  const int32_t sm = device.at("deviceVer").get<int32_t>() / 10;
  if (description.only_dbias) {
    RefuseBadBiasGradient(description, sm);
    return kNoEngine;
  }

  Graph graph;
  graph.set_device_properties(properties)
      .set_sm_version(sm)
      .set_sm_count(device.at("multiProcessorCount").get<int32_t>());
  Describe(description, graph);
  RefuseIfBad(graph.build_operation_graph());
  const std::vector<int64_t> engines = SuggestedEngines(graph);
  RefuseIfBad(graph.check_support());
  return engines.at(0);
}

void Execute(const Plan& plan, int device, CUstream stream, const std::vector<void*>& buffers,
             void* workspace) {
  if (plan.bias_gradient) return plan.bias_gradient->Run(stream, buffers);
  if (plan.split_kv) return RunInSplits(plan, device, stream, buffers, workspace);
  RunGraph(plan, device, stream, buffers, workspace);
  if (plan.gap_kernel) FillGaps(plan.gap_kernel, plan.description, stream, buffers);
}

CacheInfo PlanCacheInfo() { return {Cache().size(), Cache().capacity(), Cache().builds()}; }

}  // namespace fmha::cudnn
