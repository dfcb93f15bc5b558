#include "handlers.h"

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "common/driver.h"
#include "common/executable.h"
#include "common/fields.h"
#include "cudnn/executable.h"
#include "cudnn/stored_programs.h"
#include "launch/description.h"
#include "launch/executable.h"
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

Buffers Gather(const ffi::RemainingArgs& args, const ffi::RemainingRets& results) {
  const auto of = [](const ffi::AnyBuffer& buffer) {
    return DeviceBuffer{buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes())};
  };
  Buffers buffers;
  for (size_t i = 0; i < args.size(); ++i) {
    buffers.inputs.push_back(of(args.get<ffi::AnyBuffer>(i).value()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.results.push_back(of(*results.get<ffi::AnyBuffer>(i).value()));
  }
  return buffers;
}

void Poison(const Buffers& buffers, CUstream stream) {
  if (!poison) return;
  for (const DeviceBuffer& result : buffers.results) {
    FillAsync(result.data, 0xFF, result.bytes, stream);
  }
}

std::string_view Text(const ffi::Dictionary& attributes, const std::string& name) {
  const auto text = attributes.get<std::string_view>(name);
  Require(text.has_value(), "the call has no '" + name + "'");
  return *text;
}

std::unique_ptr<Executable> Load(const ffi::Dictionary& attributes, int device,
                                 const Buffers& buffers) {
  const std::string_view description = Text(attributes, "description");
  const Json json = ParseJson(description);
  Fields fields(json, "the description");
  return ReadVersion(fields) == launch::kVersion
             ? launch::Load(description, Text(attributes, "cubin"), device)
             : cudnn::Load(description, device, buffers);
}

// One call in a program. What it has loaded lives as long as the program does, so no cache can drop
// it, and a run neither parses nor hashes anything.
class CallState {
 public:
  static inline ffi::TypeId id = {};

  const Executable& On(int device, const ffi::Dictionary& attributes, const Buffers& buffers) {
    Slot& slot = SlotOf(device);
    const std::lock_guard lock(slot.mutex);
    if (!slot.executable) slot.executable = Load(attributes, device, buffers);
    return *slot.executable;
  }

 private:
  // A device that is loading must not hold up the others.
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Executable> executable;
  };

  Slot& SlotOf(int device) {
    const std::lock_guard lock(mutex_);
    return slots_[device];
  }

  std::mutex mutex_;
  std::map<int, Slot> slots_;
};

constexpr XLA_FFI_TypeInfo kCallStateInfo = ffi::MakeTypeInfo<CallState>();

ffi::ErrorOr<std::unique_ptr<CallState>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                     ffi::Dictionary) {
  return std::make_unique<CallState>();
}

ffi::Error Initialize(CUstream, int32_t device, ffi::RemainingArgs args, ffi::RemainingRets results,
                      ffi::Dictionary attributes, CallState* state) {
  return Guarded([&] { state->On(device, attributes, Gather(args, results)); });
}

template <Pass pass>
ffi::Error RunPass(CUstream stream, int32_t device, ffi::RemainingArgs args,
                   ffi::RemainingRets results, ffi::Dictionary attributes, CallState* state) {
  return Guarded([&] {
    const Buffers buffers = Gather(args, results);
    const Executable& executable = state->On(device, attributes, buffers);
    if (executable.pass() != pass) {
      throw std::invalid_argument("the description is of the other pass");
    }
    Poison(buffers, stream);
    executable.Run(stream, buffers);
  });
}

ffi::Error RunWithBounds(CUstream stream, int32_t device, ffi::RemainingArgs args,
                         ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Guarded([&] {
    const Buffers buffers = Gather(args, results);
    Poison(buffers, stream);
    cudnn::RunWithBounds(Text(attributes, "description"), device, stream, buffers);
  });
}

template <ffi::ExecutionStage stage>
auto OnDevice() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

template <ffi::ExecutionStage stage>
auto WithState() {
  return OnDevice<stage>().template Ctx<ffi::State<CallState>>();
}

constexpr auto kExecute = ffi::ExecutionStage::kExecute;

XLA_FFI_DEFINE_HANDLER(instantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(initialize, Initialize, WithState<ffi::ExecutionStage::kInitialize>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(forward, RunPass<Pass::kForward>, WithState<kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(backward, RunPass<Pass::kBackward>, WithState<kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(with_bounds, RunWithBounds, OnDevice<kExecute>());

}  // namespace

XLA_FFI_TypeId* const kStateId = &CallState::id;
const XLA_FFI_TypeInfo* const kStateInfo = &kCallStateInfo;
XLA_FFI_Handler* const kInstantiate = instantiate;
XLA_FFI_Handler* const kInitialize = initialize;
XLA_FFI_Handler* const kForward = forward;
XLA_FFI_Handler* const kBackward = backward;
XLA_FFI_Handler* const kWithBounds = with_bounds;

void SetPoison(bool enabled) { poison = enabled; }

}  // namespace fmha
