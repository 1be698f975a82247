#include "daemon/requests.h"

#include <algorithm>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

constexpr auto kBad = ErrorCode::kInvalidArgument;
constexpr std::int64_t kMaxRegionBytes = std::int64_t{1} << 44;

void require_range(std::string_view name, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value < low || value > high) fail(kBad, "{} {} is outside {} to {}", name, value, low, high);
}

std::string plain_name(std::string_view what, const std::string& name) {
  constexpr std::size_t kMaxLength = 128;
  const bool plain = std::ranges::all_of(name, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '-' || c == '_';
  });
  if (name.empty() || name.size() > kMaxLength || !plain) {
    fail(kBad, "{} {} must be 1 to {} letters, digits, dots, dashes or underscores", what,
         quote(name), kMaxLength);
  }
  return name;
}

}  // namespace

Key Key::from(const v1::BufferKey& key) {
  const std::string name_space =
      key.namespace_().empty() ? std::string(kDefaultNamespace) : key.namespace_();
  return {plain_name("namespace", name_space), plain_name("buffer name", key.name())};
}

v1::BufferKey Key::to_proto() const {
  v1::BufferKey key;
  key.set_namespace_(name_space);
  key.set_name(name);
  return key;
}

std::string Key::label() const {
  return "buffer " + quote(name) +
         (name_space == kDefaultNamespace ? "" : " in " + quote(name_space));
}

void validate(const v1::BufferSpec& spec) {
  if (!spec.has_all_reduce()) fail(kBad, "the spec does not say what kind of buffer it is");
  if (!v1::Launch_IsValid(spec.launch())) {
    fail(kBad, "launch mode {} is unknown", static_cast<int>(spec.launch()));
  }
  const v1::AllReduceSpec& shape = spec.all_reduce();
  require_range("world_size", spec.world_size(), 1, kMaxRanks);
  require_range("hidden", shape.hidden(), 1, kMaxHidden);
  const std::int64_t row_bytes = shape.hidden() * element_bytes(from_proto(shape.dtype()));
  require_range("max_tokens", shape.max_tokens(), 1,
                std::min(kMaxTokens, kMaxRegionBytes / row_bytes));
  require_range("arena_bytes", spec.arena_bytes(), 0, kMaxRegionBytes);
}

void validate(const Join& join) {
  if (!join.problem().empty()) {
    fail(ErrorCode::kAborted, "rank {} (pid {}) cannot take part: {}", join.rank(), join.pid(),
         quote(join.problem()));
  }
  if (join.layout_version() != kLayoutVersion) {
    fail(ErrorCode::kMismatch, "the client has layout version {} and the daemon {}; upgrade the {}",
         join.layout_version(), kLayoutVersion,
         join.layout_version() < kLayoutVersion ? "client" : "daemon");
  }
  validate(join.spec());
  require_range("rank", join.rank(), 0, join.spec().world_size() - 1);
  require_range("join_timeout_ms", join.join_timeout_ms(), 1, std::int64_t{1} << 40);
}

void require_same_spec(const v1::BufferSpec& existing, const v1::BufferSpec& wanted) {
  const auto differ = [](const auto& has, const auto& wants) {
    fail(ErrorCode::kMismatch, "it has {}, but {} was asked for; use the same spec or another name",
         has, wants);
  };
  if (summarise(existing) != summarise(wanted)) differ(summarise(existing), summarise(wanted));
  if (existing.launch() != wanted.launch() && existing.launch() != v1::LAUNCH_UNSPECIFIED &&
      wanted.launch() != v1::LAUNCH_UNSPECIFIED) {
    differ(fmt::format("launch {}", name_of(existing.launch())), name_of(wanted.launch()));
  }
  if (wanted.has_arena_bytes() &&
      (!existing.has_arena_bytes() || existing.arena_bytes() != wanted.arena_bytes())) {
    differ(existing.has_arena_bytes() ? fmt::format("arena_bytes {}", existing.arena_bytes())
                                      : "the default arena",
           fmt::format("arena_bytes {}", wanted.arena_bytes()));
  }
}

std::vector<int> place_ranks(const Platform& platform, const v1::CreateBufferRequest& request) {
  const int world_size = request.spec().world_size();
  const auto count = static_cast<int>(platform.devices().size());
  std::vector<int> devices;
  for (const std::string& uuid : request.device_uuids())
    devices.push_back(platform.find_device(uuid));
  if (devices.empty() && (count == 1 || count >= world_size)) {
    for (int rank = 0; rank < world_size; ++rank) devices.push_back(rank % count);
  }
  if (std::ssize(devices) != world_size) {
    fail(kBad, "{} devices were named for {} ranks; name one for each", devices.size(), world_size);
  }
  return devices;
}

}  // namespace commd::daemon
