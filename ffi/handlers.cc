#include "handlers.h"

#include <atomic>
#include <string>
#include <vector>

#include "libraries.h"
#include "plan.h"
#include "xla/ffi/api/ffi.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

std::atomic<bool> poison = false;

template <typename Body>
ffi::Error Guarded(Body body) {
  const std::string prefix = "jax_cudnn_fmha: ";
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(prefix + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(prefix + error.what());
  } catch (...) {
    return ffi::Error::Internal(prefix + "unknown exception");
  }
}

void* Checked(const ffi::AnyBuffer& buffer, const Tensor& tensor) {
  if (static_cast<int64_t>(buffer.size_bytes()) < tensor.bytes) {
    throw std::invalid_argument("the description gives '" + tensor.name + "' " +
                                std::to_string(tensor.bytes) + " bytes, but its buffer holds " +
                                std::to_string(buffer.size_bytes()));
  }
  return buffer.untyped_data();
}

void Run(const Plan& plan, CUstream stream, int device, const ffi::RemainingArgs& args,
         size_t inputs, const ffi::RemainingRets& results) {
  const Description& description = plan.description;
  if (inputs != description.inputs.size() || results.size() != description.outputs.size() + 1) {
    throw std::invalid_argument("the call's buffers are not the described ones and a workspace");
  }
  const auto result = [&](size_t index) { return *results.get<ffi::AnyBuffer>(index).value(); };

  std::vector<void*> buffers;
  for (size_t i = 0; i < description.inputs.size(); ++i) {
    buffers.push_back(Checked(args.get<ffi::AnyBuffer>(i).value(), description.inputs[i]));
  }
  for (size_t i = 0; i < description.outputs.size(); ++i) {
    buffers.push_back(Checked(result(i), description.outputs[i]));
  }
  const ffi::AnyBuffer workspace = result(results.size() - 1);
  if (static_cast<int64_t>(workspace.size_bytes()) < plan.workspace_bytes) {
    throw std::invalid_argument(
        "this GPU and cuDNN need a workspace of " + std::to_string(plan.workspace_bytes) +
        " bytes, but the program reserves " + std::to_string(workspace.size_bytes()) +
        ". Export it again on this set-up.");
  }

  for (size_t i = 0; poison && i < results.size(); ++i) {
    FillAsync(result(i).untyped_data(), 0xFF, result(i).size_bytes(), stream);
  }
  Execute(plan, device, stream, buffers, workspace.untyped_data());
}

template <Pass pass>
ffi::Error RunPass(CUstream stream, int32_t device, ffi::RemainingArgs args,
                   ffi::RemainingRets results, std::string_view description) {
  return Guarded([&] {
    const std::shared_ptr<const Plan> plan = GetPlan(description, device);
    if (plan->description.pass != pass) {
      throw std::invalid_argument("the description is of the other pass");
    }
    Run(*plan, stream, device, args, args.size(), results);
  });
}

Bounds ReadBounds(const ffi::RemainingArgs& args, CUstream stream) {
  const auto buffer = args.get<ffi::BufferR1<ffi::S32>>(args.size() - 1);
  if (!buffer.has_value() || buffer->element_count() != 2) {
    throw std::invalid_argument("the last input must hold the two bounds as int32");
  }
  int32_t values[2];
  CopyToHost(values, buffer->untyped_data(), sizeof(values), stream);
  const auto bound = [](int32_t value) { return value < 0 ? std::nullopt : std::optional(value); };
  return {bound(values[0]), bound(values[1])};
}

ffi::Error RunWithBounds(CUstream stream, int32_t device, ffi::RemainingArgs args,
                         ffi::RemainingRets results, std::string_view description) {
  return Guarded([&] {
    const std::shared_ptr<const Plan> plan = GetPlan(description, device, ReadBounds(args, stream));
    Run(*plan, stream, device, args, args.size() - 1, results);
  });
}

ffi::Error BuildPlan(CUstream, int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                     std::string_view description) {
  return Guarded([&] { GetPlan(description, device); });
}

template <ffi::ExecutionStage stage>
auto Signature() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("description");
}

XLA_FFI_DEFINE_HANDLER(initialize, BuildPlan, Signature<ffi::ExecutionStage::kInitialize>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(forward, RunPass<Pass::kForward>, Signature<ffi::ExecutionStage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(backward, RunPass<Pass::kBackward>,
                       Signature<ffi::ExecutionStage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(with_bounds, RunWithBounds, Signature<ffi::ExecutionStage::kExecute>());

}  // namespace

XLA_FFI_Handler* const kInitialize = initialize;
XLA_FFI_Handler* const kForward = forward;
XLA_FFI_Handler* const kBackward = backward;
XLA_FFI_Handler* const kWithBounds = with_bounds;

void SetPoison(bool enabled) { poison = enabled; }

}  // namespace fmha
