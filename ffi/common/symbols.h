// Calls functions of libraries that are opened at run time, so that the module links none of
// CUDA's.
#pragma once

#include <string>

namespace fmha {

// These throw std::runtime_error: if the library or symbol is missing, and if the status is not 0.
void* Open(const std::string& library);
void* Driver();
void* Symbol(void* library, const char* name);
void Check(const char* function, int status);

// The file that holds the symbol.
std::string PathOf(void* symbol);

// The second step lets cuda.h rename a function to its current revision first.
#define FMHA_FIND(library, name) FMHA_FIND_EXPANDED(library, name)
#define FMHA_FIND_EXPANDED(library, name) reinterpret_cast<decltype(&name)>(Symbol(library, #name))
#define FMHA_CALL(library, name, ...) Check(#name, FMHA_FIND(library, name)(__VA_ARGS__))

}  // namespace fmha
