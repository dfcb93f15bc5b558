// Lets the host and the kernels that NVRTC compiles share declarations.
#pragma once

// Makes the declarations here, and keeps their text in the constant `name`.
#define FMHA_SHARE(name, ...) \
  __VA_ARGS__                 \
  inline constexpr char name[] = #__VA_ARGS__;
