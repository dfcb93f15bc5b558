// The Python module jax_cudnn_fmha._native; _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "handlers.h"
#include "libraries.h"
#include "plan.h"

namespace nb = nanobind;

namespace {

nb::dict Stages(XLA_FFI_Handler* execute) {
  nb::dict stages;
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
  const auto plan = fmha::GetPlan(description, device);
  return std::make_tuple(plan->engine, plan->workspace_bytes);
}

auto PlanCacheInfo() {
  const fmha::CacheInfo info = fmha::PlanCacheInfo();
  return std::make_tuple(info.size, info.capacity, info.builds);
}

}  // namespace

NB_MODULE(_native, module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::exception<fmha::Refusal>(module, "Refusal", PyExc_RuntimeError);
  module.def("handlers", &Handlers);
  module.def("cudnn_version", &fmha::CudnnVersion);
  module.def("cudnn_path", &fmha::CudnnPath);
  module.def("nvrtc_path", &fmha::NvrtcPath);
  module.def("plan", &Plan, WithoutGil());
  module.def("check_support", &fmha::CheckSupport, WithoutGil());
  module.def("plan_cache_info", &PlanCacheInfo);
  module.def("set_poison", &fmha::SetPoison);
}
