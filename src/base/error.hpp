#pragma once

#include <gpuwire/types.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "base/text.hpp"

namespace gw {

/// As GPUWIRE_ERR_UNSUPPORTED, but only for the moment. It never reaches a user.
inline constexpr auto kErrNotNow = static_cast<gpuwire_result>(15);

/// The one exception of the library. Its text names the cause and, where one is known, the cure.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(gpuwire_result code, const Parts&... parts)
      : std::runtime_error{cat(parts...)}, code_{code} {}
  gpuwire_result code() const noexcept { return code_; }

 private:
  gpuwire_result code_;
};

/// Runs `step` and returns the Error that it throws, if any.
template <class Step>
std::optional<Error> error_of(const Step& step) {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

}  // namespace gw
