#include "daemon/relay/round.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"

namespace commd::daemon {
namespace {

constexpr std::size_t kSealStep = 64;
constexpr std::size_t kReadyOffset = 8;
constexpr std::size_t kClaimsOffset = 16;

}  // namespace

Round::Round(const Site& site)
    : site_(site),
      claim_bytes_(offsetof(RankClaim, counts) + site.topology.islands * sizeof(RankClaim::Counts)),
      head_bytes_(round_up<std::int64_t>(
          static_cast<std::int64_t>(kClaimsOffset + site.ranks() * claim_bytes_), kPacketBytes)),
      claims_(site.topology.world_size()) {}

std::int64_t Round::node_bytes(std::int64_t cargo_bytes) const {
  return round_up<std::int64_t>(head_bytes_ + cargo_bytes, kSealStep);
}

std::int64_t Round::say(std::byte* words, std::span<const RankClaim> claims,
                        std::int64_t cargo_bytes) {
  words[kReadyOffset] = static_cast<std::byte>(!claims.empty());
  for (std::size_t i = 0; i < claims.size(); ++i)
    std::memcpy(words + kClaimsOffset + i * claim_bytes_, &claims[i], claim_bytes_);
  ++number_;
  bytes_ = node_bytes(cargo_bytes);
  const std::uint64_t seal = seal_of(words);
  std::memcpy(words, &seal, sizeof seal);
  return bytes_;
}

/// Of all but the first word. It follows several chains at once, since there may be 256 KiB.
std::uint64_t Round::seal_of(const std::byte* words) const {
  const auto mix = [](std::uint64_t seal, std::uint64_t word) {
    return std::rotl((seal ^ word) * 0x9E3779B97F4A7C15, 29);
  };
  std::array<std::uint64_t, kSealStep / sizeof number_> chains{};
  for (std::size_t at = 0; at < static_cast<std::size_t>(bytes_); at += kSealStep) {
    decltype(chains) next;
    std::memcpy(next.data(), &words[at], kSealStep);
    if (at == 0) next.front() = number_;
    for (std::size_t i = 0; i < chains.size(); ++i) chains[i] = mix(chains[i], next[i]);
  }
  return std::accumulate(chains.begin(), chains.end(), number_, mix);
}

bool Round::hear(std::span<const std::byte> all) {
  is_ready_ = true;
  for (int node = 0; node < site_.nodes; ++node) {
    const std::byte* words = &all[node * bytes_];
    const std::uint64_t seal = seal_of(words);
    if (std::memcmp(words, &seal, sizeof seal) != 0) return false;
    is_ready_ &= words[kReadyOffset] != std::byte{};
  }
  if (!is_ready()) return true;
  for (int rank = 0; RankClaim& claim : claims_) {
    const int node = rank / site_.ranks();
    std::memcpy(&claim, &all[node * bytes_ + kClaimsOffset + rank++ % site_.ranks() * claim_bytes_],
                claim_bytes_);
    const bool sound =
        claim.first >= 0 && claim.tokens >= 0 &&
        std::ranges::all_of(std::span(claim.counts).first(site_.topology.islands),
                            [&](RankClaim::Counts counts) {
                              return counts.own_tokens >= 0 && counts.own_tokens <= claim.tokens;
                            });
    if (!sound) fail(ErrorCode::kInternal, "node {} sent counts that cannot be", node);
  }
  return true;
}

std::string describe_missing(const Site& site, const v1::NodesView& view, Signature call,
                             std::uint64_t operation) {
  constexpr int kMostNamed = 3;
  std::string text;
  int nodes = 0;
  int ranks = 0;
  for (int node = 0; node < site.nodes; ++node) {
    const v1::NodeReport::Standing& standing = view.nodes(node).standing();
    if (standing.operation() != operation) continue;
    const RankSet missing = first_ranks(site.ranks()) & ~standing.posted();
    RankSet rejected = 0;
    for (int local = 0; local < std::min(standing.rejections_size(), site.ranks()); ++local) {
      if (static_cast<std::int8_t>(standing.rejections(local) - call.rejections()) > 0)
        rejected |= only(local);
    }
    const auto name = [&](RankSet some) {
      return fmt::format("{} on node {}", name_ranks(some, node * site.ranks()), node);
    };
    if ((missing & rejected) != 0) {
      fail(ErrorCode::kMismatch, "{} #{} failed: the call of {} was refused for bad arguments",
           name_of(call.kind()), operation, name(missing & rejected));
    }
    if ((missing & standing.departed()) != 0) {
      fail(ErrorCode::kAborted, "{} #{} failed: {} closed the buffer", name_of(call.kind()),
           operation, name(missing & standing.departed()));
    }
    ranks += std::popcount(missing);
    if (missing != 0 && ++nodes <= kMostNamed) text += (nodes > 1 ? " and " : "") + name(missing);
  }
  if (nodes == 0) return "";
  if (nodes > kMostNamed) text += fmt::format(" and ranks on {} more", nodes - kMostNamed);
  return fmt::format("{} {} still at #{}", text, ranks == 1 ? "is" : "are", operation - 1);
}

void Round::compare_calls(std::uint64_t operation) const {
  const RankClaim& first = claims_.front();
  for (int rank = 1; rank < std::ssize(claims_); ++rank) {
    const RankClaim& claim = claims_[rank];
    const auto name = [&] { return fmt::format("rank {} on node {}", rank, rank / site_.ranks()); };
    if (!(claim.signature == first.signature)) {
      fail(ErrorCode::kMismatch, "ranks disagree at #{}: {}", operation,
           describe_mismatch(first.signature, claim.signature, "rank 0", name()));
    }
    // A signature has only the low bits of this count.
    if (claim.rejections != first.rejections) {
      fail(ErrorCode::kMismatch,
           "ranks disagree at #{}: rank 0 has had {} calls refused for bad arguments, and {} {}",
           operation, first.rejections, name(), claim.rejections);
    }
    if (claim.widths == first.widths) continue;
    fail(ErrorCode::kMismatch, "ranks disagree at #{}: rank 0 and {} {}", operation, name(),
         is_moe(first.signature.kind())
             ? "dispatched rows, scales or extras of different widths or dtypes"
             : "have buffers of different sizes");
  }
}

}  // namespace commd::daemon
