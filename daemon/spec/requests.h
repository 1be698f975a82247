// Checks on what callers ask for. Each gives an Error that names the cause.
#pragma once

#include <chrono>
#include <compare>
#include <optional>
#include <string>

#include "commd/error.h"
#include "commd/v1/buffer_service.pb.h"
#include "commd/v1/record.pb.h"
#include "kernels/core/status_page.h"

namespace commd::daemon {

using Join = v1::AttachRequest::Join;

/// What users call the worker's rank.
inline std::int64_t number_of(const Join& join) {
  return std::int64_t{join.node()} * join.spec().world_size() + join.rank();
}

/// Between the parts of an alias. No name has it.
inline constexpr char kAliasSeparator = ':';

struct Key {
  std::string name_space;
  std::string name;

  static Key from(const v1::BufferKey& key);
  /// For finding a buffer, which its alias does too.
  static Key or_alias(v1::BufferKey key);
  [[nodiscard]] v1::BufferKey to_proto() const;
  /// `buffer "tp0"`, with the namespace unless that is the default.
  [[nodiscard]] std::string label() const;
  /// `error`, with the label in front.
  [[nodiscard]] Error with_context(const Error& error) const {
    return {error.code(), label() + ": " + error.what()};
  }
  auto operator<=>(const Key&) const = default;
};

/// Returns `name` if it is safe in a log, a label, a terminal and a file name.
std::string plain_name(std::string_view what, const std::string& name);
void require_same_device(const v1::Record& record, const Join& join);

/// The ranks with which the worker would start a group.
RankSet founders(const Join& join);
RankSet to_rank_set(const google::protobuf::RepeatedField<std::int32_t>& ranks);
/// For a request to add, remove or mask the `named` ranks.
void require_elastic(const v1::BufferSpec& spec, RankSet named);

std::chrono::milliseconds timeout_of(std::string_view name, std::int64_t milliseconds);

/// Once this passes, no size derived from the spec overflows.
void validate(const v1::BufferSpec& spec);
void validate(const v1::CreateBufferRequest& request);
void validate(const Join& join);

/// What `wanted` leaves unset accepts any.
std::optional<Error> find_difference(const v1::BufferSpec& existing, const v1::BufferSpec& wanted);
/// A worker that starts again knows nothing of resizes, so the sizes before them do too.
std::optional<Error> find_difference(const v1::Record& record, const v1::BufferSpec& wanted);
/// One that is back from a checkpoint may also know the sizes after them.
std::optional<Error> find_difference(const v1::Record& record, const Join& join);

}  // namespace commd::daemon
