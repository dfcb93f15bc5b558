#include "common/nvrtc.h"

#include <nvrtc.h>

#include <memory>
#include <stdexcept>

#include "common/symbols.h"

namespace fmha {
namespace {

void* Nvrtc(int cuda) { return Open("libnvrtc.so." + std::to_string(cuda)); }

std::string Log(void* nvrtc, nvrtcProgram program) {
  size_t bytes;
  FMHA_CALL(nvrtc, nvrtcGetProgramLogSize, program, &bytes);
  std::string log(bytes, '\0');
  FMHA_CALL(nvrtc, nvrtcGetProgramLog, program, log.data());
  return log.c_str();
}

std::string Cubin(void* nvrtc, nvrtcProgram program) {
  size_t bytes;
  FMHA_CALL(nvrtc, nvrtcGetCUBINSize, program, &bytes);
  std::string cubin(bytes, '\0');
  FMHA_CALL(nvrtc, nvrtcGetCUBIN, program, cubin.data());
  return cubin;
}

}  // namespace

std::string NvrtcPath(int cuda) { return PathOf(Symbol(Nvrtc(cuda), "nvrtcVersion")); }

std::pair<int, int> NvrtcVersion(int cuda) {
  std::pair<int, int> version;
  FMHA_CALL(Nvrtc(cuda), nvrtcVersion, &version.first, &version.second);
  return version;
}

Compiled Compile(int cuda, const std::string& source,
                 const std::map<std::string, std::string>& headers,
                 const std::vector<std::string>& options) {
  std::vector<const char*> names, texts, flags;
  for (const auto& [name, text] : headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  for (const std::string& option : options) flags.push_back(option.c_str());

  void* const nvrtc = Nvrtc(cuda);
  nvrtcProgram program;
  FMHA_CALL(nvrtc, nvrtcCreateProgram, &program, source.c_str(), "fmha.cu", names.size(),
            texts.data(), names.data());
  const std::shared_ptr<nvrtcProgram> owner(&program, FMHA_FIND(nvrtc, nvrtcDestroyProgram));
  const nvrtcResult status =
      FMHA_FIND(nvrtc, nvrtcCompileProgram)(program, flags.size(), flags.data());
  if (status != NVRTC_SUCCESS) {
    throw std::runtime_error(std::string("NVRTC cannot compile a kernel (") +
                             FMHA_FIND(nvrtc, nvrtcGetErrorString)(status) + "):\n" +
                             Log(nvrtc, program));
  }
  return {Cubin(nvrtc, program), Log(nvrtc, program)};
}

}  // namespace fmha
