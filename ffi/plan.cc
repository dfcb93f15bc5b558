#include "plan.h"

#include <algorithm>
#include <unordered_map>

#include "graph.h"
#include "libraries.h"
#include "lru_cache.h"

namespace fmha {
namespace {

using Graph = fe::graph::Graph;
using Knobs = std::unordered_map<fe::KnobType_t, int64_t>;

constexpr size_t kCacheCapacity = 512;

// Never destroyed: at exit the driver may be gone already.
LruCache<Plan>& Cache() {
  static auto& cache = *new LruCache<Plan>(kCacheCapacity);
  return cache;
}

void RefuseIfBad(fe::error_t status) {
  if (status.is_bad()) throw Refusal(status.get_message());
}

void Describe(const Description& description, Graph& graph) {
  try {
    GraphBuilder(description, graph).Build();
  } catch (const std::runtime_error& error) {
    // The frontend throws when none of its attention implementations fits.
    throw Refusal(error.what());
  }
  RefuseIfBad(graph.validate());
}

struct Candidate {
  int64_t index;
  Engine engine;
};

// The configurations worth trying, best first.
std::vector<Candidate> Candidates(const Description& description, Graph& graph) {
  RefuseIfBad(graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  const int64_t suggested = graph.get_execution_plan_count();
  if (const auto& preferred = description.preferred_engine) {
    Knobs knobs;
    for (const auto& [knob, value] : preferred->knobs) {
      knobs[static_cast<fe::KnobType_t>(knob)] = value;
    }
    // A stored program may prefer a configuration that this cuDNN lacks: that is no error.
    (void)graph.create_execution_plan(preferred->id, knobs);
  }

  std::vector<Candidate> candidates;
  const std::vector<int64_t>& excluded = description.excluded_engines;
  for (int64_t index = 0; index < graph.get_execution_plan_count(); ++index) {
    Engine engine;
    Knobs knobs;
    RefuseIfBad(graph.get_engine_and_knobs_at_index(index, engine.id, knobs));
    if (std::count(excluded.begin(), excluded.end(), engine.id)) continue;
    for (const auto& [knob, value] : knobs) engine.knobs[static_cast<int64_t>(knob)] = value;
    candidates.insert(index < suggested ? candidates.end() : candidates.begin(), {index, engine});
  }
  if (candidates.empty()) throw Refusal("every engine that fits the graph is excluded");
  return candidates;
}

Plan BuildPlan(std::string_view text, int device) {
  Description description = ParseDescription(text);
  const DeviceScope scope(device);
  const HandleLease handle(device, /*stream=*/nullptr);
  auto graph = std::make_shared<Graph>();
  Describe(description, *graph);
  RefuseIfBad(graph->build_operation_graph(handle.get()));

  std::string first_failure;
  for (const Candidate& candidate : Candidates(description, *graph)) {
    fe::error_t status = graph->build_plan_at_index(candidate.index);
    if (status.is_good()) {
      int64_t workspace_bytes = 0;
      RefuseIfBad(graph->get_workspace_size(workspace_bytes));
      return {std::move(description), candidate.engine, workspace_bytes, std::move(graph)};
    }
    if (first_failure.empty()) first_failure = status.get_message();
  }
  throw Refusal("no engine compiles: " + first_failure);
}

}  // namespace

std::shared_ptr<const Plan> GetPlan(std::string_view description, int device) {
  return Cache().GetOrBuild(std::to_string(device).append(":").append(description),
                            [&] { return BuildPlan(description, device); });
}

std::vector<Engine> SupportingEngines(std::string_view text, const std::string& device_json) {
  const Description description = ParseDescription(text);
  CudnnLibrary();
  auto properties = std::make_shared<fe::DeviceProperties>();
  RefuseIfBad(properties->deserialize({device_json.begin(), device_json.end()}));
  const auto device = nlohmann::json::parse(device_json);

  Graph graph;
  graph.set_device_properties(properties)
      .set_sm_version(device.at("deviceVer").get<int32_t>() / 10)
      .set_sm_count(device.at("multiProcessorCount").get<int32_t>());
  Describe(description, graph);
  RefuseIfBad(graph.build_operation_graph());
  std::vector<Engine> engines;
  for (const Candidate& candidate : Candidates(description, graph)) {
    engines.push_back(candidate.engine);
  }
  RefuseIfBad(graph.check_support());
  return engines;
}

void Execute(const Plan& plan, int device, CUstream stream, const std::vector<void*>& buffers,
             void* workspace) {
  std::unordered_map<int64_t, void*> pointers;
  int64_t uid = kFirstUid;
  for (void* buffer : buffers) pointers[uid++] = buffer;
  const HandleLease handle(device, stream);
  fe::error_t status = plan.graph->execute(handle.get(), pointers, workspace);
  if (status.is_bad()) throw std::runtime_error("cuDNN failed: " + status.get_message());
}

CacheInfo PlanCacheInfo() { return {Cache().size(), Cache().capacity(), Cache().builds()}; }

}  // namespace fmha
