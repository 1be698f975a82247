#pragma once

#include <string>
#include <thread>

namespace commd::cli {

/// While it lives, a line on the terminal says what is being done and for how long. Work that ends
/// within half a second, and output that is not a terminal, get none.
class Activity {
 public:
  explicit Activity(std::string doing);

 private:
  std::jthread thread_;
};

}  // namespace commd::cli
