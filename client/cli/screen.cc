#include "client/cli/screen.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>

#include "kernels/base/fail.h"

namespace commd::cli {
namespace {

constexpr const char* kOtherPageAndNoCursor = "\x1b[?1049h\x1b[?25l";
constexpr const char* kUsualPageAndCursor = "\x1b[?25h\x1b[?1049l";

void write_now(const char* text) {
  static_cast<void>(std::fputs(text, stdout));
  static_cast<void>(std::fflush(stdout));
}

}  // namespace

bool is_terminal(int fd) {
  const char* kind = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe)
  return isatty(fd) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

TerminalSize terminal_size(int fd) {
  winsize size{};
  if (ioctl(fd, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) return {};
  return {size.ws_row, size.ws_col};
}

Screen::Screen() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGTSTP}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signals_ = UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!signals_) fail_errno("watch for signals");
  if (termios settings{}; tcgetattr(STDIN_FILENO, &settings) == 0) {
    keyboard_ = settings;
    settings.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    settings.c_cc[VMIN] = 1;
    tcsetattr(STDIN_FILENO, TCSANOW, &settings);
  }
  write_now(kOtherPageAndNoCursor);
}

Screen::~Screen() {
  write_now(kUsualPageAndCursor);
  if (keyboard_) tcsetattr(STDIN_FILENO, TCSAFLUSH, &*keyboard_);
}

void Screen::draw(std::string_view text) {
  const TerminalSize size = terminal_size(STDOUT_FILENO);
  std::string page = "\x1b[H";
  for (std::size_t row = 1; !text.empty() && row <= size.rows; ++row) {
    const std::size_t end = std::min(text.find('\n'), text.size() - 1);
    std::string line(text.substr(0, end));
    if (const auto left = std::ranges::count(text, '\n'); row == size.rows && left > 1)
      line = fmt::format("... and {} more", left);
    page += fmt::format("{}{}\x1b[K", row == 1 ? "" : "\n", line.substr(0, size.columns - 1));
    text.remove_prefix(end + 1);
  }
  write_now((page + "\x1b[J").c_str());
}

bool Screen::wait(std::chrono::milliseconds time) const {
  using Clock = std::chrono::steady_clock;
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
    std::array<pollfd, 2> watched{
        {{signals_.get(), POLLIN, 0}, {keyboard_ ? STDIN_FILENO : -1, POLLIN, 0}}};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now());
    poll(watched.data(), watched.size(), std::max(static_cast<int>(left.count()), 0));
    if (watched[0].revents != 0) return false;
    if (char key = 0; watched[1].revents != 0 && (read(STDIN_FILENO, &key, 1) != 1 || key == 'q'))
      return false;
  }
  return true;
}

}  // namespace commd::cli
