#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "kernels/base/unique_fd.h"

namespace commd {

/// Another process of this same program. Its owner must call finish().
class Child {
 public:
  explicit Child(std::vector<std::string> arguments);

  /// Waits for it to end, or kills it once `gives_up` is true. Returns all that it printed.
  [[nodiscard]] std::string finish(const std::function<bool()>& gives_up = {}) const;

 private:
  pid_t pid_ = 0;
  UniqueFd output_;
};

}  // namespace commd
