#include "common/symbols.h"

#include <dlfcn.h>

#include <stdexcept>

namespace fmha {

void* Open(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

void* Driver() {
  static void* const library = Open("libcuda.so.1");
  return library;
}

void* Symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("missing symbol ") + name);
  return symbol;
}

void Check(const char* function, int status) {
  if (status != 0) {
    throw std::runtime_error(std::string(function) + " failed with status " +
                             std::to_string(status));
  }
}

std::string PathOf(void* symbol) {
  Dl_info info;
  return dladdr(symbol, &info) ? info.dli_fname : "";
}

}  // namespace fmha
