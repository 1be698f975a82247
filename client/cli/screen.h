// The terminal.
#pragma once

#include <termios.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string_view>

#include "kernels/base/unique_fd.h"

namespace commd::cli {

struct TerminalSize {
  std::size_t rows = 24;
  std::size_t columns = 80;
};

/// Whether it is one that takes escape codes.
bool is_terminal(int fd);
TerminalSize terminal_size(int fd);

/// Takes over the terminal, and gives it back as it was. Make it before any thread starts.
class Screen {
 public:
  Screen();
  ~Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;

  /// Replaces what is shown, cutting what does not fit.
  static void draw(std::string_view text);
  /// False if the user quits meanwhile, with q or a signal.
  [[nodiscard]] bool wait(std::chrono::milliseconds time) const;

 private:
  UniqueFd signals_;
  std::optional<termios> keyboard_;  // As it was.
};

}  // namespace commd::cli
