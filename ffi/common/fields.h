// Reads a description's JSON strictly.
#pragma once

#include <cudnn_frontend/thirdparty/nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "common/executable.h"
#include "common/require.h"

namespace fmha {

using Json = nlohmann::json;

inline Json ParseJson(std::string_view text) {
  const auto shallow = [](int depth, Json::parse_event_t, Json&) {
    Require(depth < 16, "it is nested too deeply");
    return true;
  };
  Json json = Json::parse(text, shallow, /*allow_exceptions=*/false);
  Require(!json.is_discarded(), "it is not JSON");
  return json;
}

// Hands out the fields of one object, so that whatever nobody asked for can be refused.
class Fields {
 public:
  Fields(const Json& object, const std::string& what) : object_(object) {
    Require(object.is_object(), what + " must be an object");
  }

  template <typename T>
  std::optional<T> Optional(const std::string& name) {
    read_.insert(name);
    const auto field = object_.find(name);
    if (field == object_.end() || field->is_null()) return std::nullopt;
    try {
      T value = field->get<T>();
      // The JSON library narrows numbers silently. Converting back shows any loss.
      Require(Json(value) == *field, "'" + name + "' is out of range");
      return value;
    } catch (const Json::exception& error) {
      Require(false, "'" + name + "': " + error.what());
      throw;
    }
  }

  template <typename T>
  T Required(const std::string& name) {
    std::optional<T> value = Optional<T>(name);
    Require(value.has_value(), "'" + name + "' is missing");
    return *std::move(value);
  }

  template <typename T>
  T Or(const std::string& name, T fallback) {
    return Optional<T>(name).value_or(std::move(fallback));
  }

  void RefuseUnread() const {
    for (const auto& field : object_.items()) {
      Require(read_.count(field.key()), "unknown field '" + field.key() + "'");
    }
  }

 private:
  const Json& object_;
  std::set<std::string> read_;
};

inline int64_t ReadVersion(Fields& fields) {
  const int64_t version = fields.Required<int64_t>("version");
  if (version != 1 && version != 2) {
    throw std::invalid_argument("attention description version " + std::to_string(version) +
                                " is unknown: this jax_cudnn_fmha reads versions 1 and 2. "
                                "Upgrade the package, or export the program again.");
  }
  return version;
}

// Reads "version" and "pass", the two fields that every version of the description has.
inline Pass ReadHeading(Fields& fields, int64_t version) {
  Require(ReadVersion(fields) == version, "expected version " + std::to_string(version));
  const auto pass = fields.Required<std::string>("pass");
  Require(pass == "forward" || pass == "backward", "unknown pass '" + pass + "'");
  return pass == "forward" ? Pass::kForward : Pass::kBackward;
}

}  // namespace fmha
