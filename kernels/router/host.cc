#include <array>

#include "kernels/router/select.h"

namespace commd::host {
namespace {

struct Thread {
  static constexpr int kSize = 1;
  static int lane() { return 0; }
  static void sync() {}
  static float sum(float value) { return value; }
  static std::uint64_t most(std::uint64_t value) { return value; }
  static void count(std::int32_t& word) { ++std::atomic_ref(word); }
};

}  // namespace

void route(const RouterOp& op) {
  using Selection = router::Selection<Thread>;
  std::array<std::uint32_t, Selection::words_for(kMaxExperts)> words{};
  for (int token = 0; token < op.tokens; ++token) Selection(op, token, words.data()).run();
}

}  // namespace commd::host
