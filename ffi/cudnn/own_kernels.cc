#include "cudnn/own_kernels.h"

#include <mutex>
#include <vector>

#include "common/driver.h"
#include "common/nvrtc.h"
#include "cudnn/library.h"

// Has the assembler copy a file of kernels/ into a constant.
#define FMHA_EMBED(symbol, file)                                                \
  asm(".pushsection .rodata\n.hidden " #symbol "\n.globl " #symbol "\n" #symbol \
      ":\n"                                                                     \
      ".incbin \"cudnn/kernels/" file "\"\n.byte 0\n.popsection");              \
  extern "C" __attribute__((visibility("hidden"))) const char symbol[]

FMHA_EMBED(fmha_bias_gradient, "bias_gradient.cuh");
FMHA_EMBED(fmha_bias_gradient_arguments, "bias_gradient_arguments.h");
FMHA_EMBED(fmha_gaps, "gaps.cuh");
FMHA_EMBED(fmha_gaps_arguments, "gaps_arguments.h");
FMHA_EMBED(fmha_split_kv, "split_kv.cuh");
FMHA_EMBED(fmha_split_kv_arguments, "split_kv_arguments.h");

namespace fmha::cudnn {
namespace {

std::map<std::string, std::string> Sources() {
  return {{"bias_gradient.cuh", fmha_bias_gradient},
          {"bias_gradient_arguments.h", fmha_bias_gradient_arguments},
          {"gaps.cuh", fmha_gaps},
          {"gaps_arguments.h", fmha_gaps_arguments},
          {"split_kv.cuh", fmha_split_kv},
          {"split_kv_arguments.h", fmha_split_kv_arguments}};
}

std::vector<std::string> Options(const Switches& switches, int sm) {
  // The suffix "a" enables wgmma on Hopper.
  std::vector<std::string> options = {
      "--gpu-architecture=sm_" + std::to_string(sm) + (sm == 90 ? "a" : ""), "--std=c++17"};
  for (const auto& [name, on] : switches) options.push_back("-D" + name + (on ? "=1" : "=0"));
  return options;
}

}  // namespace

CUfunction OwnKernel(const std::string& file, const Switches& switches, const std::string& name,
                     int device, int shared_bytes) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, std::vector<std::string>>, std::string> cubins;
  const std::vector<std::string> options = Options(switches, ComputeCapability(device));
  const std::lock_guard lock(mutex);
  std::string& cubin = cubins[{file, options}];
  if (cubin.empty()) {
    cubin = Compile(CudnnCuda(), "#include \"" + file + "\"", Sources(), options).cubin;
  }
  return LoadKernel(cubin, name, device, shared_bytes);
}

}  // namespace fmha::cudnn
