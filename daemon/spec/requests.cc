#include "daemon/spec/requests.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

constexpr std::int64_t kMaxRegionBytes = std::int64_t{1} << 44;
constexpr int kMaxAllowedUids = 64;

void validate_relayed(const v1::BufferSpec& spec) {
  const char* why = spec.nodes() > 1 ? "spans nodes" : "has GPUs without peer access";
  require_range("the number of ranks on all nodes", count_ranks(spec), 1,
                spec.no_peer_access() ? kMaxIslands : kMaxWorld);
  if (spec.launch() == v1::LAUNCH_INLINE)
    fail_invalid("it {}, so the daemon launches its operations; ask for auto or daemon launch",
                 why);
  if (spec.moe().elastic() || spec.moe().shared_arenas())
    fail_invalid("it {}, and so can neither be elastic nor share its arenas", why);
}

void validate(const v1::Purpose& purpose) {
  constexpr int kMaxLength = 32;  // So that an alias is no longer than a name may be.
  for (const auto& [what, text] : {std::pair("the engine", purpose.engine()),
                                   {"the engine's group", purpose.group()},
                                   {"the drop-in", purpose.drop_in()}}) {
    require_range(fmt::format("the length of {}", what), std::ssize(text), 1, kMaxLength);
    plain_name(what, text);
  }
  if (!purpose.engine_version().empty())
    plain_name("the engine's version", purpose.engine_version());
}

}  // namespace

std::string plain_name(std::string_view what, const std::string& name) {
  constexpr std::size_t kMaxLength = 128;
  const bool plain = std::ranges::all_of(name, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '-' || c == '_';
  });
  if (name.empty() || name.size() > kMaxLength || !plain) {
    fail_invalid("{} {} must be 1 to {} letters, digits, dots, dashes or underscores", what,
                 quote(name), kMaxLength);
  }
  return name;
}

Key Key::from(const v1::BufferKey& key) {
  const std::string name_space =
      key.namespace_().empty() ? std::string(kDefaultNamespace) : key.namespace_();
  return {plain_name("namespace", name_space), plain_name("buffer name", key.name())};
}

Key Key::or_alias(v1::BufferKey key) {
  const std::string name = key.name();
  std::ranges::replace(*key.mutable_name(), kAliasSeparator, '.');
  try {
    return {from(key).name_space, name};
  } catch (const Error&) {
    key.set_name(name);
    return from(key);  // The error then has the name as it was given.
  }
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
  if (spec.kind_case() == v1::BufferSpec::KIND_NOT_SET)
    fail_invalid("the spec does not say what kind of buffer it is");
  if (!v1::Launch_IsValid(spec.launch())) {
    fail_invalid("launch mode {} is unknown", static_cast<int>(spec.launch()));
  }
  const Shape shape = shape_of(spec);
  require_range("world_size", spec.world_size(), 1, kMaxRanks);
  require_range("nodes", spec.nodes(), 0, kMaxIslands);
  if (is_relayed(spec)) validate_relayed(spec);
  require_range("hidden", shape.hidden, 1, kMaxHidden);
  std::int64_t most_tokens = std::min(kMaxTokens, kMaxRegionBytes / shape.row_bytes());
  if (shape.moe) {
    require_range("num_experts", shape.num_experts, 1, kMaxExperts);
    require_range("top_k", shape.top_k, 1, kMaxTopK);
    if (shape.mask_lost && !shape.elastic) fail_invalid("mask_lost needs an elastic buffer");
    most_tokens = std::min<std::int64_t>({kMaxMoeTokens, kMaxChoices / shape.top_k,
                                          kMaxWorldChoices / shape.top_k / count_ranks(spec)});
  }
  require_range("max_tokens", shape.max_tokens, 1, most_tokens);
  require_range("arena_bytes", spec.arena_bytes(), 0, kMaxRegionBytes);
  require_range("one_shot_max_bytes", shape.one_shot_max_bytes.value_or(0), 0, kMaxRegionBytes);
  require_range("the number of allowed_uids", spec.allowed_uids_size(), 0, kMaxAllowedUids);
}

void validate(const v1::CreateBufferRequest& request) {
  validate(request.spec());
  const int named = request.device_uuids_size();
  if (named != 0 && named != request.spec().world_size()) {
    fail_invalid("{} devices were named for {} ranks; name one for each", named,
                 request.spec().world_size());
  }
}

void validate(const Join& join) {
  if (!join.problem().empty()) {
    fail(ErrorCode::kAborted, "rank {} (pid {}) cannot take part: {}", number_of(join), join.pid(),
         quote(join.problem()));
  }
  require_same_layout(join.layout_version(), kLayoutVersion);
  constexpr int kMaxJobLength = 256;
  require_range("the length of the job's name", std::ssize(join.job().name()), 0, kMaxJobLength);
  require_range("the length of the group token", std::ssize(join.job().group_token()), 0,
                kMaxJobLength);
  validate(join.spec());
  if (const v1::BufferSpec& restored = join.restoring().spec(); join.has_restoring()) {
    validate(restored);
    if (restored.kind_case() != join.spec().kind_case() ||
        restored.world_size() != join.spec().world_size() ||
        restored.nodes() != join.spec().nodes())
      fail_invalid("the worker's account of its checkpoint contradicts its spec");
  }
  if (join.has_purpose()) validate(join.purpose());
  require_range("rank", join.rank(), 0, join.spec().world_size() - 1);
  require_range("node", join.node(), 0, count_nodes(join.spec()) - 1);
  timeout_of("join_timeout_ms", join.join_timeout_ms());
  if (join.first_ranks() != 0 && !join.spec().moe().elastic())
    fail_invalid("only an elastic buffer can start with some of its ranks");
  if ((join.first_ranks() & ~first_ranks(join.spec().world_size())) != 0)
    fail_invalid("first_ranks names a rank past the most, which is {}",
                 join.spec().world_size() - 1);
}

void require_same_device(const v1::Record& record, const Join& join) {
  if (record.device_uuids(join.rank()) == join.device().uuid()) return;
  fail(ErrorCode::kMismatch, "rank {} has its memory on {}, but its worker uses {}",
       number_of(join), record.device_uuids(join.rank()), join.device().uuid());
}

RankSet founders(const Join& join) {
  return join.first_ranks() != 0 ? join.first_ranks()
                                 : first_ranks(std::clamp(join.spec().world_size(), 0, kMaxRanks));
}

RankSet to_rank_set(const google::protobuf::RepeatedField<std::int32_t>& ranks) {
  RankSet set = 0;
  for (const int rank : ranks) {
    require_range("a rank", rank, 0, kMaxRanks - 1);
    set |= only(rank);
  }
  return set;
}

void require_elastic(const v1::BufferSpec& spec, RankSet named) {
  if (!spec.moe().elastic()) fail_invalid("it is not elastic, so its ranks are fixed");
  if (const RankSet past = named & ~first_ranks(spec.world_size()); past != 0)
    fail_invalid("it has at most {} ranks, and so no {}", spec.world_size(), name_ranks(past));
}

std::chrono::milliseconds timeout_of(std::string_view name, std::int64_t milliseconds) {
  require_range(name, milliseconds, 1, std::int64_t{1} << 40);
  return std::chrono::milliseconds(milliseconds);
}

std::optional<Error> find_difference(const v1::BufferSpec& existing, const v1::BufferSpec& wanted) {
  const auto differ = [](const auto& has, const auto& wants) {
    return Error(ErrorCode::kMismatch,
                 fmt::format("it has {}, but {} was asked for; use the same spec or another name",
                             has, wants));
  };
  const auto allowed = [](const v1::BufferSpec& spec) {
    const std::set uids(spec.allowed_uids().begin(), spec.allowed_uids().end());
    return fmt::format("allowed_uids [{}]", fmt::join(uids, ", "));
  };
  if (summarise(existing) != summarise(wanted))
    return differ(summarise(existing), summarise(wanted));
  if (existing.launch() != wanted.launch() && existing.launch() != v1::LAUNCH_UNSPECIFIED &&
      wanted.launch() != v1::LAUNCH_UNSPECIFIED) {
    return differ(fmt::format("launch {}", name_of(existing.launch())), name_of(wanted.launch()));
  }
  if (wanted.no_peer_access() && !existing.no_peer_access()) return differ("peer access", "none");
  if (wanted.has_arena_bytes() &&
      (!existing.has_arena_bytes() || existing.arena_bytes() != wanted.arena_bytes())) {
    return differ(existing.has_arena_bytes() ? fmt::format("arena_bytes {}", existing.arena_bytes())
                                             : "the default arena",
                  fmt::format("arena_bytes {}", wanted.arena_bytes()));
  }
  const auto cutoff = [](const v1::BufferSpec& spec) {
    const auto bytes = shape_of(spec).one_shot_max_bytes;
    return bytes ? fmt::format("one_shot_max_bytes {}", *bytes) : "the default one_shot_max_bytes";
  };
  if (wanted.all_reduce().has_one_shot_max_bytes() && cutoff(existing) != cutoff(wanted))
    return differ(cutoff(existing), cutoff(wanted));
  if (!wanted.allowed_uids().empty() && allowed(existing) != allowed(wanted)) {
    return differ(allowed(existing), allowed(wanted));
  }
  return std::nullopt;
}

std::optional<Error> find_difference(const v1::Record& record, const v1::BufferSpec& wanted) {
  const bool as_it_began = !find_difference(record.first_spec(), wanted) &&
                           shape_of(wanted).is_like(shape_of(record.spec()));
  return as_it_began ? std::nullopt : find_difference(record.spec(), wanted);
}

std::optional<Error> find_difference(const v1::Record& record, const Join& join) {
  if (join.has_restoring() && !find_difference(record, join.restoring().spec()))
    return std::nullopt;
  return find_difference(record, join.spec());
}

}  // namespace commd::daemon
