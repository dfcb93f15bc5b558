#pragma once

#include <stdexcept>
#include <string>

namespace fmha {

// States something that a description must satisfy.
inline void Require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument("malformed attention description: " + message);
}

}  // namespace fmha
