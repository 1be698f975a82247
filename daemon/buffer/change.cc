#include "daemon/buffer/change.h"

#include <fmt/format.h>

#include <algorithm>

#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

void apply(const v1::ResizeBufferRequest& sizes, v1::BufferSpec& spec) {
  const Shape old = shape_of(spec);
  if (!old.moe && (sizes.has_num_experts() || sizes.has_top_k() || sizes.has_role()))
    fail(ErrorCode::kInvalidArgument, "it is for all-reduce, and so has no experts, top_k or role");
  Shape shape = old;
  if (sizes.has_max_tokens()) shape.max_tokens = sizes.max_tokens();
  if (sizes.has_hidden()) shape.hidden = sizes.hidden();
  if (sizes.has_dtype()) shape.dtype = from_proto(sizes.dtype());
  if (sizes.has_num_experts()) shape.num_experts = sizes.num_experts();
  if (sizes.has_top_k()) shape.top_k = sizes.top_k();
  if (sizes.has_role()) shape.role = from_proto(sizes.role());
  v1::BufferSpec asked = spec;
  set_shape(asked, shape);
  if (sizes.has_arena_bytes()) asked.set_arena_bytes(sizes.arena_bytes());
  validate(asked);
  if (sizes.grow_only()) {
    shape.max_tokens = std::max(shape.max_tokens, old.max_tokens);
    shape.hidden = std::max(shape.hidden, old.hidden);
    shape.top_k = std::max(shape.top_k, old.top_k);
    set_shape(asked, shape);
    if (sizes.has_arena_bytes() && sizes.arena_bytes() < wanted_arena_bytes(spec)) {
      asked.set_arena_bytes(wanted_arena_bytes(spec));
    }
    validate(asked);
  }
  spec = std::move(asked);
}

void apply(const Change& change, v1::Record::State& state) {
  if (change.kind == Change::kResize) apply(change.sizes, *state.mutable_spec());
  if (change.kind == Change::kSuspend || change.kind == Change::kResume)
    state.set_suspended(change.kind == Change::kSuspend);
}

/// Only those that will be members keep memory, and an incoming worker brings its own device.
void plan_members(const Session& session, const Change& change, ChangePlan& plan) {
  v1::Record& record = plan.record;
  const RankSet members = (session.enrolled() | change.add) & ~change.remove;
  if (members == 0) fail(kBad, "that would leave it with no rank; destroy it instead");
  if (change.kind == Change::kReset) plan.incoming = session.vacant(members);
  if (!session.is_elastic()) return;
  record.set_absent_ranks(first_ranks(session.world_size()) & ~members);
  for (int rank = 0; !record.persistent() && rank < session.world_size(); ++rank) {
    if (!includes(members, rank)) record.set_device_uuids(rank, "");
    if (includes(plan.incoming & session.waiting(), rank))
      record.set_device_uuids(rank, session.replacements.at(rank)->join.device().uuid());
  }
}

void add_traffic(Objections& objections, Session& session, bool forced) {
  // Longer than the gap between two steps of an engine.
  constexpr std::chrono::milliseconds kLull{200};
  if (forced && session.has_failed()) return;
  const Progress& progress = session.progress();
  for (int index = 0; index < session.world_size(); ++index) {
    const Progress::Rank& rank = progress.rank(index);
    if (!includes(session.attached(), index)) continue;
    if (!rank.inside && (forced || Clock::now() - rank.moved >= kLull)) continue;
    return objections.push_back(
        {Objection::kTraffic, fmt::format("{} is in mid-traffic, at operation #{}",
                                          session.name(only(index)), rank.operation)});
  }
}

/// A worker that replaces a lost one may come before the loss is noticed, and so look like a rival.
void add_rivals(Objections& objections, const Session& session) {
  constexpr std::chrono::seconds kNoticeTime{1};
  for (const Member* rival : session.rivals) {
    if (!includes(session.attached(), rival->rank())) continue;
    return objections.push_back(
        {Clock::now() - rival->since < kNoticeTime ? Objection::kPassing : Objection::kLasting,
         fmt::format("pid {} waits for rank {}, which has a worker, so the new workers may be "
                     "another job's; give each job its own COMMD_JOB or buffer name",
                     rival->join.pid(), number_of(rival->join))});
  }
}

}  // namespace

std::string Change::label() const {
  if (kind == kSuspend) return "suspend";
  if ((add | remove) != 0) {
    return (add != 0 ? "add " + name_ranks(add) : "") + (add != 0 && remove != 0 ? " and " : "") +
           (remove != 0 ? "remove " + name_ranks(remove) : "");
  }
  if (kind != kResize) return kind == kResume ? "resume" : "reset";
  std::vector<std::string> parts;
  if (sizes.has_max_tokens()) parts.push_back(fmt::format("max_tokens {}", sizes.max_tokens()));
  if (sizes.has_hidden()) parts.push_back(fmt::format("hidden {}", sizes.hidden()));
  if (sizes.has_dtype())
    parts.push_back(fmt::format("dtype {}", name_of(from_proto(sizes.dtype()))));
  if (sizes.has_num_experts()) parts.push_back(fmt::format("num_experts {}", sizes.num_experts()));
  if (sizes.has_top_k()) parts.push_back(fmt::format("top_k {}", sizes.top_k()));
  if (sizes.has_role()) parts.push_back(fmt::format("role {}", name_of(from_proto(sizes.role()))));
  if (sizes.has_arena_bytes()) parts.push_back(fmt::format("arena_bytes {}", sizes.arena_bytes()));
  return fmt::format("resize to {}{}", sizes.grow_only() ? "at least " : "",
                     fmt::join(parts, ", "));
}

void keep_operators_state(const v1::Record& before, v1::Record& after) {
  if (!before.persistent() || before.has_without_workers()) return;
  *after.mutable_without_workers()->mutable_spec() = before.spec();
  after.mutable_without_workers()->set_suspended(before.suspended());
}

ChangePlan plan_change(const Entry& entry, const Change& change, std::int64_t granularity) {
  ChangePlan plan{.record = entry.record};
  v1::BufferSpec& spec = *plan.record.mutable_spec();
  if (change.kind == Change::kResize) apply(change.sizes, spec);
  if (change.kind == Change::kSuspend || change.kind == Change::kResume) {
    plan.record.set_suspended(change.kind == Change::kSuspend);
  }
  const Session* session = entry.session.get();
  const bool running = session != nullptr && session->is_running();
  if (const RankSet named = change.add | change.remove; named != 0) {
    require_elastic(spec, named);
    if ((change.add & change.remove) != 0)
      fail(kBad, "{} cannot be both added and removed", name_ranks(change.add & change.remove));
    if (!running && !entry.awaits_return()) fail(ErrorCode::kConflict, "no group is running on it");
  }
  if (plan.record.has_without_workers() && !change.options.has_participant())
    apply(change, *plan.record.mutable_without_workers());
  plan.needed = plan.record.SerializeAsString() != entry.record.SerializeAsString();
  if (plan.needed && change.options.has_participant())
    keep_operators_state(entry.record, plan.record);
  if (running) plan_members(*session, change, plan);

  v1::Layout current = entry.storage ? entry.storage->layout() : v1::Layout();
  if (change.kind == Change::kReset) {
    const RankSet absent = plan.record.absent_ranks();
    plan.needed = plan.drains =
        running && (session->has_failed() || change.is_joint_reset() || plan.incoming != 0 ||
                    !change.join_token.empty() || absent != current.absent_ranks());
    current.clear_slot();  // A lost rank may still be writing to the old ones.
  }
  plan.layout = plan_layout(spec, plan.record.suspended(), granularity, current);
  plan.layout.set_absent_ranks(plan.record.absent_ranks());
  if (change.kind == Change::kReset) return plan;

  // Nodes have no common count of calls at which to take up a growth.
  plan.drains = is_relayed(spec) || takes_memory(current, plan.layout) ||
                !shape_of(spec).is_like(shape_of(entry.record.spec()));
  return plan;
}

Objections find_objections(const Entry& entry, const Change& change, const ChangePlan& plan) {
  Session& session = *entry.session;
  const Shape now = shape_of(entry.record.spec());
  const Shape next = shape_of(plan.record.spec());
  if (!change.options.has_participant() &&
      (now.dtype != next.dtype || now.num_experts != next.num_experts || now.top_k != next.top_k)) {
    return {{Objection::kLasting,
             "its workers compute with its dtype, experts and top_k, so only their own resize() "
             "may change those"}};
  }
  if (!session.is_running()) {
    const bool can_change = entry.record.persistent() && !session.has_started();
    return can_change ? Objections() : Objections{{Objection::kPassing, "its ranks are joining"}};
  }
  Objections objections = find_stakes(entry, change, plan);
  const auto object = [&](RankSet ranks, Objection::Kind kind, std::string_view words) {
    if (ranks != 0)
      objections.push_back({kind, fmt::format(fmt::runtime(words), session.name(ranks))});
  };
  const RankSet staying = ~plan.layout.absent_ranks();
  object(session.absent() & staying, Objection::kPassing,
         "{} did not come back after the daemon restarted");
  object(
      session.attached_where([](const Member& member) { return member.unanswered > 0; }) & staying,
      Objection::kPassing, "{} did not answer the last change, and may be stopped");
  if (change.kind == Change::kReset) {
    const RankSet missing = session.unreplaced(plan.incoming);
    object(missing & session.enrolled(), Objection::kPassing,
           "no worker has joined in place of {}");
    if ((missing & ~session.enrolled()) != 0) {
      objections.push_back({Objection::kPassing, "no worker is waiting to join as " +
                                                     name_ranks(missing & ~session.enrolled())});
    }
    if (missing == 0 && (plan.incoming & ~session.enrolled()) != 0 && !change.is_collective() &&
        !change.options.force() && !session.has_failed()) {
      objections.push_back({Objection::kLasting,
                            "only its workers know where a step ends, and a newcomer's first call "
                            "would pair with their next; have them change the members, or force it "
                            "while they are between steps"});
    }
    if (plan.incoming != 0) add_rivals(objections, session);
    if ((session.attached() & staying) == 0)
      objections.push_back({Objection::kLasting, "none of its workers would stay"});
  } else {
    object(session.vacant(), Objection::kLasting, "it is without {}, so replace and reset first");
  }
  // Workers that ask together have finished their own operations.
  if (plan.drains && !change.is_collective())
    add_traffic(objections, session, change.may_fail_traffic());
  return objections;
}

void require_addresses(const Session& session, const ChangePlan& plan) {
  for (int rank = 0; rank < session.world_size(); ++rank) {
    if (!includes(session.attached(), rank)) continue;
    const Stakes& stakes = session.page().stakes[rank];
    for (const auto& [room_bytes, bytes] :
         {std::pair(load_shared(stakes.staging_room_bytes), size_bytes(plan.layout.staging())),
          std::pair(load_shared(stakes.arena_room_bytes), size_bytes(plan.layout.arena()))}) {
      if (room_bytes <= 0 || bytes <= room_bytes) continue;
      fail(ErrorCode::kOutOfMemory,
           "{} reserved addresses for {} when it joined, and {} is too much; join again",
           session.name(only(rank)), human_bytes(room_bytes), human_bytes(bytes));
    }
  }
}

Objections find_stakes(const Entry& entry, const Change& change, const ChangePlan& plan) {
  Objections objections;
  if (!plan.drains || change.kind == Change::kReset) return objections;
  const Session& session = *entry.session;
  const bool is_inline = session.membership.launch() == v1::LAUNCH_INLINE;
  const v1::Layout& current = entry.storage->layout();
  // What it will have when it is next resumed.
  const v1::Layout awake = plan_layout(plan.record.spec(), false, current.control_bytes());
  const std::int64_t usable_bytes = size_bytes(is_inline ? awake.slot() : awake.staging());
  // Only a worker that is inside the request can have its tensors moved or taken.
  const bool moves_arena = !change.is_collective() && !entry.record.suspended() &&
                           plan.layout.arena().kept() < current.arena().chunk_bytes_size();
  const std::int64_t safe_bytes =
      moves_arena ? kept_bytes(plan.layout.arena()) : size_bytes(awake.arena());

  for (int rank = 0; rank < session.world_size(); ++rank) {
    if (!includes(session.attached(), rank)) continue;
    const Stakes& stakes = session.page().stakes[rank];
    const std::int64_t pinned_bytes = load_shared(stakes.pinned_bytes);
    const auto spoils_graph = [&](std::int64_t captured_bytes, std::int64_t left_bytes) {
      if (captured_bytes <= left_bytes) return false;
      const Signature call{load_shared(stakes.captured_call.shape),
                           load_shared(stakes.captured_call.call)};
      objections.push_back(
          {Objection::kLasting,
           fmt::format("{} has captured {}, which needs {} where {} would be left; force spoils "
                       "that graph",
                       session.name(only(rank)), describe_call(call), human_bytes(captured_bytes),
                       human_bytes(left_bytes))});
      return true;
    };
    if (change.kind == Change::kResize && !change.options.force() && !change.is_collective() &&
        !spoils_graph(load_shared(stakes.captured_bytes), usable_bytes)) {
      spoils_graph(load_shared(stakes.served_slot_bytes), size_bytes(awake.slot()));
    }
    if (pinned_bytes > safe_bytes) {
      objections.push_back(
          {Objection::kLasting,
           fmt::format(
               "{} has had tensors in the first {} of its arena, and only {} would stay; {}",
               session.name(only(rank)), human_bytes(pinned_bytes), human_bytes(safe_bytes),
               moves_arena ? "only the workers' own resize() or suspend() may unmap those"
                           : "drop them, or raise arena_bytes")});
    }
  }
  return objections;
}

}  // namespace commd::daemon
