// Calls functions of the libraries that are opened at run time.
#pragma once

namespace fmha {

void* Driver();

// Both throw std::runtime_error: if the symbol is missing, and if the status is not zero.
void* Symbol(void* library, const char* name);
void Check(const char* function, int status);

// The second step lets cuda.h rename a function to its current revision first.
#define FMHA_FIND(library, name) FMHA_FIND_EXPANDED(library, name)
#define FMHA_FIND_EXPANDED(library, name) reinterpret_cast<decltype(&name)>(Symbol(library, #name))
#define FMHA_CALL(library, name, ...) Check(#name, FMHA_FIND(library, name)(__VA_ARGS__))

}  // namespace fmha
