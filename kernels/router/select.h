// Routing one token, for a team that is a warp on the GPU and one thread on the CPU.
//
// A Team has kSize, lane(), sync(), the reductions sum() and most(), and count(), which adds 1 to a
// word that other teams share.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/base/portable.h"
#include "kernels/router/op.h"

namespace commd::router {

// Keys order as scores do. These two are below all of those.
inline constexpr std::uint32_t kCommitted = 0;
inline constexpr std::uint32_t kLastResort = 1;

/// No expert has it, so a dispatch says that it is wrong.
inline constexpr int kNoReplica = -2;

COMMD_HOST_DEVICE inline bool is_finite(float score) {
  return (bits_of(score) & 0x7F800000) != 0x7F800000;
}

COMMD_HOST_DEVICE inline std::uint32_t key_of(float score) {
  if (score != score) return kLastResort;  // NOLINT(misc-redundant-expression): NaN
  const std::uint32_t bits = bits_of(score + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

COMMD_HOST_DEVICE inline float score_of(std::uint32_t key) {
  return float_of(key >> 31 != 0 ? key << 1 >> 1 : ~key);
}

template <class Team>
class Selection {
 public:
  /// `words` has room for words_for(), and is the team's alone.
  COMMD_HOST_DEVICE Selection(const RouterOp& op, std::int64_t token, std::uint32_t* words)
      : op_(op),
        token_(token),
        logits_(op.logits + token * op.experts),
        chosen_(words),
        group_keys_(words + kMaxTopK),
        keys_(group_keys_ + kMaxExpertGroups) {}

  static constexpr COMMD_HOST_DEVICE int words_for(int experts) {
    return kMaxTopK + kMaxExpertGroups + experts;
  }

  COMMD_HOST_DEVICE void run() {
    if (!op_.grouped) prepare_softmax();
    for (int expert = Team::lane(); expert < op_.experts; expert += Team::kSize) {
      const float score = probability(expert) + (op_.bias == nullptr ? 0 : op_.bias[expert]);
      keys_[expert] = op_.grouped && !is_finite(score) ? kLastResort : key_of(score);
      if (op_.dense_weights != nullptr) op_.dense_weights[token_ * op_.experts + expert] = 0;
    }
    Team::sync();
    const bool blind = op_.grouped && !keep_groups();
    for (int k = 0; k < op_.top_k; ++k) {
      const std::uint64_t best = take_best(keys_, op_.experts);
      const bool counts = !op_.grouped || best >> 32 != kLastResort;
      if (Team::lane() == 0) chosen_[k] = (blind ? k : index_of(best)) | (counts ? 0 : kWeightless);
    }
    Team::sync();
    write(blind);
  }

 private:
  static constexpr std::uint32_t kWeightless = 1 << 16;

  static COMMD_HOST_DEVICE int index_of(std::uint64_t best) {
    return static_cast<int>(~static_cast<std::uint32_t>(best));
  }

  /// Returns the key above the complement of its index.
  static COMMD_HOST_DEVICE std::uint64_t take_best(std::uint32_t* keys, int count) {
    std::uint64_t best = 0;
    for (int i = Team::lane(); i < count; i += Team::kSize)
      best = greater(best, std::uint64_t{keys[i]} << 32 | ~static_cast<std::uint32_t>(i));
    best = Team::most(best);
    if (index_of(best) % Team::kSize == Team::lane()) keys[index_of(best)] = kCommitted;
    return best;
  }

  COMMD_HOST_DEVICE void prepare_softmax() {
    std::uint32_t largest = 0;
    for (int expert = Team::lane(); expert < op_.experts; expert += Team::kSize)
      largest = greater(largest, key_of(logits_[expert]));
    largest_ = score_of(static_cast<std::uint32_t>(Team::most(largest)));
    float sum = 0;
    for (int expert = Team::lane(); expert < op_.experts; expert += Team::kSize)
      sum += expf(logits_[expert] - largest_);
    sum_ = Team::sum(sum);
  }

  [[nodiscard]] COMMD_HOST_DEVICE float probability(int expert) const {
    return op_.grouped ? 1 / (1 + expf(-logits_[expert])) : expf(logits_[expert] - largest_) / sum_;
  }

  /// Puts the experts of the other groups last. False if too few groups have a score.
  COMMD_HOST_DEVICE bool keep_groups() {
    const int size = greater(op_.experts / op_.groups, 1);
    for (int group = Team::lane(); group < op_.groups; group += Team::kSize) {
      std::uint32_t first = kLastResort;
      std::uint32_t second = kLastResort;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        second = greater(second, lesser(first, keys_[expert]));
        first = greater(first, keys_[expert]);
      }
      group_keys_[group] = key_of(score_of(first) + (size == 1 ? 0 : score_of(second)));
    }
    bool enough = true;
    for (int kept = 0; kept < op_.kept_groups; ++kept)
      enough = take_best(group_keys_, op_.groups) >> 32 != kLastResort;
    Team::sync();
    for (int expert = Team::lane(); expert < op_.experts; expert += Team::kSize) {
      if (group_keys_[expert / size] != kCommitted) keys_[expert] = kLastResort;
    }
    return enough;
  }

  /// The same on every call and rank.
  [[nodiscard]] COMMD_HOST_DEVICE int replica_of(int expert, int k) const {
    const int period = op_.tokens <= 1024 ? op_.tokens : ceil_div(op_.tokens, 256);
    auto state = static_cast<std::uint32_t>(token_ + 256 * (token_ % period));
    for (int draw = 0; draw <= k; ++draw) {
      state ^= state >> 7;
      state ^= state << 9;
      state ^= state >> 13;
    }
    const int count = op_.replica_counts[expert];
    if (count < 1 || count > op_.most_replicas) return kNoReplica;
    return op_.replicas[std::int64_t{expert} * op_.most_replicas + state % count];
  }

  COMMD_HOST_DEVICE void write(bool blind) const {
    const auto share = [&](int k) {
      return (chosen_[k] & kWeightless) != 0 ? 0 : probability(static_cast<int>(chosen_[k]));
    };
    float sum = 0;
    for (int k = Team::lane(); k < op_.top_k; k += Team::kSize) sum += share(k);
    sum = op_.normalise ? Team::sum(sum) + (op_.grouped ? 1e-20F : 0) : 1;
    for (int k = Team::lane(); k < op_.top_k; k += Team::kSize) {
      const auto expert = static_cast<int>(chosen_[k] & ~kWeightless);
      const float weight = blind ? 1 / static_cast<float>(op_.top_k) : share(k) / sum * op_.scale;
      const std::int64_t index = token_ * op_.top_k + k;
      const int id = op_.replicas == nullptr ? expert : replica_of(expert, k);
      if (op_.wide_ids) {
        static_cast<std::int64_t*>(op_.ids)[index] = id;
      } else {
        static_cast<std::int32_t*>(op_.ids)[index] = id;
      }
      op_.weights[index] = weight;
      if (op_.dense_weights != nullptr) op_.dense_weights[token_ * op_.experts + expert] = weight;
      if (op_.loads != nullptr) Team::count(op_.loads[expert]);
    }
  }

  const RouterOp& op_;
  std::int64_t token_;
  const float* logits_;
  std::uint32_t* chosen_;
  std::uint32_t* group_keys_;
  std::uint32_t* keys_;  // Between syncs, a lane touches only every kSize-th of these.
  float largest_ = 0;
  float sum_ = 1;
};

}  // namespace commd::router
