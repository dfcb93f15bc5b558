// The Python module jax_cudnn_fmha._native; _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/nvrtc.h"
#include "cudnn/library.h"
#include "cudnn/plan.h"
#include "handlers.h"
#include "launch/description.h"

namespace nb = nanobind;

namespace {

nb::dict StateType() {
  nb::dict type;
  type["type_id"] = nb::capsule(fmha::kStateId);
  type["type_info"] = nb::capsule(fmha::kStateInfo);
  return type;
}

nb::dict Stages(XLA_FFI_Handler* execute) {
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(fmha::kInstantiate));
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(fmha::kInitialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return stages;
}

nb::dict Handlers() {
  nb::dict handlers;
  handlers["forward"] = Stages(fmha::kForward);
  handlers["backward"] = Stages(fmha::kBackward);
  handlers["with_bounds"] = nb::capsule(reinterpret_cast<void*>(fmha::kWithBounds));
  return handlers;
}

auto Plan(const std::string& description, int device) {
  const auto plan = fmha::cudnn::GetPlan(description, device);
  return std::make_tuple(plan->engine, plan->workspace_bytes);
}

auto PlanCacheInfo() {
  const fmha::cudnn::CacheInfo info = fmha::cudnn::PlanCacheInfo();
  return std::make_tuple(info.size, info.capacity, info.builds);
}

auto Compile(int cuda, const std::string& source, const std::map<std::string, std::string>& headers,
             const std::vector<std::string>& options) {
  const fmha::Compiled compiled = [&] {
    const nb::gil_scoped_release released;
    return fmha::Compile(cuda, source, headers, options);
  }();
  return std::make_pair(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
}

auto CheckLaunches(std::string_view description, const nb::bytes& cubin, int sm) {
  const auto parsed =
      fmha::launch::ParseDescription(description, {cubin.c_str(), cubin.size()}, sm);
  std::vector<std::vector<size_t>> places;
  for (const auto& launch : parsed.launches) places.push_back(launch.places);
  return places;
}

}  // namespace

NB_MODULE(_native, module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::exception<fmha::cudnn::Refusal>(module, "Refusal", PyExc_RuntimeError);
  module.def("state_type", &StateType);
  module.def("handlers", &Handlers);
  module.def("cudnn_version", &fmha::cudnn::CudnnVersion);
  module.def("cudnn_path", &fmha::cudnn::CudnnPath);
  module.def("cudnn_cuda", &fmha::cudnn::CudnnCuda);
  module.def("nvrtc_path", &fmha::NvrtcPath);
  module.def("nvrtc_version", &fmha::NvrtcVersion);
  module.def("compile", &Compile);
  module.def("check_launches", &CheckLaunches);
  module.def("plan", &Plan, WithoutGil());
  module.def("check_support", &fmha::cudnn::CheckSupport, WithoutGil());
  module.def("plan_cache_info", &PlanCacheInfo);
  module.def("set_poison", &fmha::SetPoison);
}
