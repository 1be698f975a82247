#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "kernels/base/fail.h"

namespace commd::testing {

/// A temporary folder with a short path, so that a socket fits in it.
class Folder {
 public:
  Folder() {
    if (mkdtemp(path_.data()) == nullptr) fail_errno("make a folder");
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = "/tmp/commdXXXXXX";
};

}  // namespace commd::testing
