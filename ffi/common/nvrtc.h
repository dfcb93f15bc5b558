// Compiles CUDA C++ with NVRTC, which needs neither a toolkit nor a GPU.
//
// `cuda` is the major version of the NVRTC to use. Everything here throws std::runtime_error if
// that library cannot be opened. Once JAX has started its GPU backend, JAX's copy is the one found.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

namespace fmha {

std::string NvrtcPath(int cuda);
std::pair<int, int> NvrtcVersion(int cuda);

struct Compiled {
  // Machine code, since the driver may be too old for this NVRTC's PTX.
  std::string cubin;
  std::string log;
};

// `headers` holds what the source may include, by name. A failure's message holds the log.
Compiled Compile(int cuda, const std::string& source,
                 const std::map<std::string, std::string>& headers,
                 const std::vector<std::string>& options);

}  // namespace fmha
