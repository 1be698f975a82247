// Checks on what callers ask for. Each throws an Error that names the cause.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "commd/error.h"
#include "commd/v1/buffer_service.pb.h"
#include "proto/ipc/platform.h"

namespace commd::daemon {

using Join = v1::AttachRequest::Join;

struct Key {
  std::string name_space;
  std::string name;

  static Key from(const v1::BufferKey& key);
  [[nodiscard]] v1::BufferKey to_proto() const;
  /// `buffer "tp0"`, with the namespace unless that is the default.
  [[nodiscard]] std::string label() const;
  /// `error`, with the label in front.
  [[nodiscard]] Error blame(const Error& error) const {
    return {error.code(), label() + ": " + error.what()};
  }
  auto operator<=>(const Key&) const = default;
};

/// Once this passes, no size derived from the spec overflows.
void validate(const v1::BufferSpec& spec);
void validate(const Join& join);

/// An unset launch mode or arena size in `wanted` accepts any.
void require_same_spec(const v1::BufferSpec& existing, const v1::BufferSpec& wanted);

/// Each rank's device, by number.
std::vector<int> place_ranks(const Platform& platform, const v1::CreateBufferRequest& request);

}  // namespace commd::daemon
