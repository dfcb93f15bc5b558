#pragma once

#include <stdexcept>
#include <string>

namespace fmha {

// Throws std::invalid_argument unless a description meets the condition.
inline void Require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument("malformed attention description: " + message);
}

}  // namespace fmha
