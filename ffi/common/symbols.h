// Calls functions of libraries that are opened at run time, so that the module links none of
// CUDA's.
#pragma once

#include <string>

namespace fmha {

// These throw std::runtime_error for a missing library, a missing symbol or a status other than 0.
void* Open(const std::string& library);
void* Driver();
void* Symbol(void* library, const char* name);
void Check(const char* function, int status);

// The file that holds the symbol.
std::string PathOf(void* symbol);

// FMHA_FIND expands `name` before quoting it, since macros in cuda.h append suffixes like _v2.
#define FMHA_FIND(library, name) FMHA_FIND_EXPANDED(library, name)
#define FMHA_FIND_EXPANDED(library, name) reinterpret_cast<decltype(&name)>(Symbol(library, #name))
#define FMHA_CALL(library, name, ...) Check(#name, FMHA_FIND(library, name)(__VA_ARGS__))

}  // namespace fmha
