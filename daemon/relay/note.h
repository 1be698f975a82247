#pragma once

#include <cstring>
#include <optional>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {

/// An error, or none, as it goes from one daemon to another.
struct Note {
  std::uint32_t code = 0;  ///< 1 + the ErrorCode, or 0.
  char text[StatusPage::kNoteBytes] = {};

  static Note of(const std::optional<Error>& error) {
    Note note;
    if (!error) return note;
    note.code = static_cast<std::uint32_t>(error->code()) + 1;
    std::string_view(error->what()).copy(note.text, sizeof note.text);
    return note;
  }

  [[nodiscard]] std::optional<Error> read() const {
    if (code == 0) return std::nullopt;
    return Error(to_error_code(code - 1), plain({text, strnlen(text, sizeof text)}));
  }
};

}  // namespace commd::daemon
