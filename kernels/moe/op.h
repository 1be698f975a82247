#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/core/release.h"
#include "kernels/core/signature.h"
#include "kernels/moe/handle.h"
#include "kernels/quant/formats.h"

namespace commd {

/// A token is sent as planes: its row, its scales, and extras.
inline constexpr int kMaxPlanes = 2 + kMaxExtras;
inline constexpr int kMaxPlaneBytes = kMaxHidden * 4;
inline constexpr int kMaxAlignment = 4096;

/// When a dispatch gets its outputs. One that gets them between its two halves is always pulled.
enum class Sizing : std::uint8_t {
  kGiven,
  kCounting,  ///< The send half. It hears the peers, and its only output is a handle's counts.
  kCounted,   ///< The receive half.
};

/// One rank's part of an MoE call. Ranks may differ in `tokens`, `max_tokens`, `rows` and
/// `alignment`.
///
///   kDispatch:  every plane of each token goes to the rows that `layout` gives it
///   kCombine:   output = round(biases + each rank's part, in FP32 and rank order), where a part is
///               round(sum of the token's rows there, times their weights, in top-k order)
///   kBalance:   makes a handle, by which a dispatch gives all ranks as many rows; see balance.h
///   kPrefetch:  slot i of the output gets expert ids[i], of `rows` packets, from its owner's input
struct MoeOp {
  enum Operand : std::uint8_t {
    kIds,
    kWeights,
    kPlacement,
    kFactors,
    kOldHandle,
    kInput,  ///< One for each plane. A combine has its input and then two biases.
    kOutput = kInput + kMaxPlanes,
    kOutIds = kOutput + kMaxPlanes,
    kOutWeights,
    kSources,
    kHandle,
    kOperands,
    // Of kBalance: each slot's expert or -1, and each group's end and then each one's rows.
    kSlotExperts = kOutput,
    kGroups,
  };

  OpKind kind = OpKind::kDispatch;
  DType dtype = DType::kBFloat16;
  Layout layout = Layout::kFlat;
  Quantisation quantisation = Quantisation::kNone;
  Weighting weighting = Weighting::kNone;
  Sizing sizing = Sizing::kGiven;
  bool wide_ids = false;
  bool column_major_scales = false;
  bool programmatic_launch = false;
  Release earliest_release = Release::kAtExit;
  /// Peers may have kFlat where this has kGrouped, or the reverse. Only the receiver places rows.
  bool own_layout = false;
  bool counts_loads = true;  ///< False if ExpertLoads is laid out for another number of experts.
  bool balanced = false;     ///< For a dispatch or a combine: `experts` counts BalancedGroups.
  /// A mask leaves the call with the remaining ranks' results, and not with poison; see retry.h.
  bool shrinks = false;
  bool is_retry = false;
  int sm_budget = 0;
  int rank = 0;
  int world_size = 1;
  int experts = 0;
  int top_k = 0;
  int tokens = 0;
  int max_tokens = 0;  ///< The most that any rank may have.
  int hidden = 0;
  int rows = 0;  ///< Of a dispatch's outputs, or a combine's input.
  int alignment = 1;
  int placement_size = 0;
  int slots = 0;
  int side_bytes[kMaxPlanes - 1] = {};  ///< A row of each input plane after the first, or 0.
  /// For a dispatch, a byte for the element type of each input plane. Ranks only compare it.
  std::uint64_t plane_types = 0;
  std::byte* at[kOperands] = {};

  template <class T>
  [[nodiscard]] COMMD_HOST_DEVICE T* as(int operand) const {
    return reinterpret_cast<T*>(at[operand]);
  }

  /// Whether a token has a row for each of its experts, not one for the rank.
  [[nodiscard]] COMMD_HOST_DEVICE bool is_expanded() const {
    return RowLayout{.layout = layout}.is_expanded();
  }
  [[nodiscard]] COMMD_HOST_DEVICE RowLayout row_layout() const {
    return {layout, column_major_scales, run_rows(), alignment, rows};
  }
  /// Whether each run starts at a row that does not depend on the routing.
  [[nodiscard]] COMMD_HOST_DEVICE bool has_fixed_runs() const {
    return layout == Layout::kBatched || layout == Layout::kRankMajor;
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool lacks_room_for(std::int64_t needed_rows) const {
    return kind == OpKind::kDispatch && !only_counts() && !has_fixed_runs() && needed_rows > rows;
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool only_counts() const {
    return kind == OpKind::kCountRows || sizing == Sizing::kCounting;
  }
  [[nodiscard]] COMMD_HOST_DEVICE ExpertRanges ranges() const { return {experts, world_size}; }
  [[nodiscard]] COMMD_HOST_DEVICE BalancedGroups groups() const { return {ranges().most(), slots}; }
  [[nodiscard]] COMMD_HOST_DEVICE bool moves_tokens() const { return kind <= OpKind::kCombine; }
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t expert_bytes() const {
    return std::int64_t{rows} * kPacketBytes;
  }
  /// What the handle is for.
  [[nodiscard]] int handle_experts() const {
    return kind == OpKind::kBalance ? world_size * groups().each() : experts;
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool needs_tensor_largest() const {
    return quantisation == Quantisation::kFp8Tensor && at[kFactors] == nullptr;
  }

  // Bytes in one row of a plane.
  [[nodiscard]] int input_bytes(int plane) const;
  [[nodiscard]] int wire_bytes(int plane) const;
  [[nodiscard]] int output_bytes(int plane) const;

  [[nodiscard]] COMMD_HOST_DEVICE int run_rows() const {
    if (layout == Layout::kBatched) return world_size * max_tokens;
    return layout == Layout::kRankMajor ? max_tokens : rows;
  }
  [[nodiscard]] HandleLayout handle_layout() const;
  /// HandleHead::seal.
  [[nodiscard]] std::uint32_t seal() const;
  [[nodiscard]] ExpertIds expert_ids() const;
  [[nodiscard]] Signature signature(std::uint32_t grid) const;

  /// The size that the operand has if it is there; 0 if this call has no use for it.
  [[nodiscard]] std::int64_t bytes(int operand) const;

  /// A failure fills this much of an output with poison(): NaN, ids of -1, and counts of 0.
  [[nodiscard]] std::int64_t poisoned_bytes(int operand) const;
  [[nodiscard]] COMMD_HOST_DEVICE std::uint8_t poison(int operand) const {
    return operand == kHandle || (kind == OpKind::kBalance && operand == kGroups) ? 0 : 0xFF;
  }
};

/// Whether the token goes to any expert. One that does not is padding, and may hold anything.
COMMD_HOST_DEVICE inline bool is_routed(const ExpertIds& ids, int top_k, std::int64_t token) {
  COMMD_NO_UNROLL
  for (int k = 0; k < top_k; ++k) {
    if (ids.place(ids.load(static_cast<int>(token) * top_k + k)) >= 0) return true;
  }
  return false;
}

/// The rows that `layout` needs whatever the routing. Only those fields of `op` must be valid that
/// describe the routing.
std::int64_t worst_case_rows(const MoeOp& op);

}  // namespace commd
