// The XLA custom call that runs a description's launches on the CPU, as ffi/launch does on a GPU.
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>

#include "runtime/runtime.h"
#include "xla/ffi/api/ffi.h"

namespace emulator {
namespace {

namespace ffi = xla::ffi;

// The widest access that a thread makes.
constexpr size_t kBufferAlignment = 16;
constexpr size_t kMostArgumentBytes = 4096;

using Buffers = std::deque<GuardedMemory>;

template <typename T>
T Read(std::istream& words) {
  T x;
  if (!(words >> x)) throw std::runtime_error("the launches are malformed");
  return x;
}

// A kernel's one struct, in which each member is aligned to its size.
struct Arguments {
  alignas(16) char bytes[kMostArgumentBytes] = {};
  size_t size = 0;

  template <typename T>
  void Append(T x) {
    size += -size % sizeof(x);
    if (size + sizeof(x) > sizeof(bytes)) throw std::runtime_error("too many arguments");
    std::memcpy(bytes + size, &x, sizeof(x));
    size += sizeof(x);
  }
};

Arguments ReadArguments(std::istream& words, const Buffers& buffers) {
  Arguments arguments;
  for (std::string type; words >> type;) {
    if (type == "int32") {
      arguments.Append(Read<int32_t>(words));
    } else if (type == "int64") {
      arguments.Append(Read<int64_t>(words));
    } else if (type == "float32") {
      arguments.Append<float>(std::stod(Read<std::string>(words)));
    } else if (type == "pointer") {
      char* const buffer = buffers.at(Read<size_t>(words)).data();
      arguments.Append(buffer + Read<int64_t>(words));
    } else {
      throw std::runtime_error("an argument of type " + type + " is not emulated");
    }
  }
  return arguments;
}

const Kernel& FindKernel(const std::string& library, const std::string& name) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW);
  void* const kernel = handle ? dlsym(handle, ("emulated_" + name).c_str()) : nullptr;
  if (!kernel) throw std::runtime_error(dlerror());
  return *static_cast<const Kernel*>(kernel);
}

void RunLaunch(const Kernel& kernel, std::istream& words, const Buffers& buffers) {
  const auto blocks = Read<unsigned>(words), threads = Read<unsigned>(words),
             shared_bytes = Read<unsigned>(words);
  const Arguments arguments = ReadArguments(words, buffers);
  const size_t size = arguments.size + -arguments.size % kernel.argument_alignment;
  if (size != kernel.argument_bytes) {
    throw std::runtime_error("the arguments have " + std::to_string(size) +
                             " bytes, and the kernel takes " +
                             std::to_string(kernel.argument_bytes));
  }
  Run({kernel, blocks, threads, shared_bytes, arguments.bytes});
  for (const GuardedMemory& buffer : buffers) {
    if (!buffer.HasIntactMargins()) throw std::runtime_error("write out of range");
  }
}

// `launches` has a line for each launch. See `_line` in launching.py.
ffi::Error Handle(ffi::RemainingArgs inputs, ffi::RemainingRets results, std::string_view library,
                  std::string_view launches) {
  // The CPU's devices call from threads of their own, and there is one emulated GPU.
  static std::mutex gpu;
  const std::lock_guard lock(gpu);
  Buffers buffers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ffi::AnyBuffer input = *inputs.get<ffi::AnyBuffer>(i);
    GuardedMemory& copy = buffers.emplace_back(input.size_bytes(), kBufferAlignment);
    std::memcpy(copy.data(), input.untyped_data(), input.size_bytes());
    copy.MakeReadOnly();
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.emplace_back((*results.get<ffi::AnyBuffer>(i))->size_bytes(), kBufferAlignment);
  }
  std::istringstream lines{std::string(launches)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    const auto name = Read<std::string>(words);
    try {
      RunLaunch(FindKernel(std::string(library), name), words, buffers);
    } catch (const std::exception& error) {
      return ffi::Error::Internal("emulated " + name + ": " + error.what());
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    std::memcpy(result.untyped_data(), buffers[inputs.size() + i].data(), result.size_bytes());
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace emulator

XLA_FFI_DEFINE_HANDLER_SYMBOL(EmulateLaunches, emulator::Handle,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("library")
                                  .Attr<std::string_view>("launches"));
