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
    fail_invalid("it is for all-reduce, and so has no experts, top_k or role");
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
void plan_members(const WorkerGroup& group, const Change& change, ChangePlan& plan) {
  v1::Record& record = plan.record;
  const RankSet members = (group.enrolled() | change.add) & ~change.remove;
  if (members == 0) fail_invalid("that would leave it with no rank; destroy it instead");
  if (change.kind == Change::kReset) plan.incoming = group.vacant(members);
  if (!group.is_elastic()) return;
  record.set_absent_ranks(first_ranks(group.world_size()) & ~members);
  for (int rank = 0; !record.persistent() && rank < group.world_size(); ++rank) {
    if (!includes(members, rank)) record.set_device_uuids(rank, "");
    if (includes(plan.incoming & group.waiting(), rank))
      record.set_device_uuids(rank, group.replacements.at(rank)->join.device().uuid());
  }
}

void add_traffic(Blockers& blockers, WorkerGroup& group, bool forced) {
  // Longer than the gap between two steps of an engine.
  constexpr std::chrono::milliseconds kLull{200};
  if (forced && group.has_failed()) return;
  const Progress& progress = group.progress();
  for (int index = 0; index < group.world_size(); ++index) {
    const Progress::Rank& rank = progress.rank(index);
    if (!includes(group.attached(), index)) continue;
    if (!rank.inside && (forced || Clock::now() - rank.moved >= kLull)) continue;
    return blockers.push_back(
        {Blocker::kTraffic, fmt::format("{} is in mid-traffic, at operation #{}",
                                        group.name(only(index)), rank.operation)});
  }
}

/// A worker that replaces a lost one may come before the loss is noticed, and so look like a rival.
void add_rivals(Blockers& blockers, const WorkerGroup& group) {
  constexpr std::chrono::seconds kNoticeTime{1};
  for (const Worker* rival : group.rivals) {
    if (!includes(group.attached(), rival->rank())) continue;
    return blockers.push_back(
        {Clock::now() - rival->since < kNoticeTime ? Blocker::kPassing : Blocker::kLasting,
         fmt::format("pid {} waits for rank {}, which has a worker, so the new workers may be "
                     "another job's; give each job its own COMMD_JOB or buffer name",
                     rival->join.pid(), number_of(rival->join))});
  }
}

}  // namespace

std::string Change::label() const {
  if (kind == kSuspend) return "suspend";
  if (readmit_within) return "readmit masked ranks";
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

void restore_sizes(v1::Record& record, const v1::BufferSpec& earlier) {
  const Shape shape = shape_of(earlier);
  v1::ResizeBufferRequest sizes;
  sizes.set_max_tokens(shape.max_tokens);
  sizes.set_hidden(shape.hidden);
  sizes.set_dtype(to_proto(shape.dtype));
  if (earlier.has_arena_bytes()) sizes.set_arena_bytes(earlier.arena_bytes());
  if (shape.moe) {
    sizes.set_num_experts(shape.num_experts);
    sizes.set_top_k(shape.top_k);
    sizes.set_role(to_proto(shape.role));
  }
  const v1::Record before = record;
  apply(sizes, *record.mutable_spec());
  if (record.SerializeAsString() != before.SerializeAsString())
    keep_operators_state(before, record);
}

ChangePlan plan_change(const ManagedBuffer& buffer, const Change& change,
                       std::int64_t granularity) {
  ChangePlan plan{.record = buffer.record()};
  v1::BufferSpec& spec = *plan.record.mutable_spec();
  if (change.kind == Change::kResize) apply(change.sizes, spec);
  if (change.kind == Change::kSuspend || change.kind == Change::kResume) {
    plan.record.set_suspended(change.kind == Change::kSuspend);
  }
  const WorkerGroup* group = buffer.group().get();
  const bool running = group != nullptr && group->is_running();
  if (const RankSet named = change.add | change.remove; named != 0) {
    require_elastic(spec, named);
    if ((change.add & change.remove) != 0)
      fail_invalid("{} cannot be both added and removed", name_ranks(change.add & change.remove));
    if (!running && !buffer.is(ManagedBuffer::State::kAwaitingWorkers))
      fail(ErrorCode::kConflict, "no group is running on it");
  }
  if (plan.record.has_without_workers() && !change.options.has_participant())
    apply(change, *plan.record.mutable_without_workers());
  plan.needed = plan.record.SerializeAsString() != buffer.record().SerializeAsString();
  if (plan.needed && change.options.has_participant())
    keep_operators_state(buffer.record(), plan.record);
  if (running) plan_members(*group, change, plan);

  v1::Layout current = buffer.storage() ? buffer.storage()->layout() : v1::Layout();
  if (change.kind == Change::kReset) {
    const RankSet absent = plan.record.absent_ranks();
    plan.needed = plan.drains =
        running && (group->has_failed() || change.is_joint_reset() || plan.incoming != 0 ||
                    !change.join_token.empty() || absent != current.absent_ranks());
    current.clear_slot();  // A lost rank may still be writing to the old ones.
  }
  plan.layout = plan_layout(spec, plan.record.suspended(), granularity, current);
  plan.layout.set_absent_ranks(plan.record.absent_ranks());
  if (change.kind == Change::kReset) return plan;

  // Nodes have no common count of calls at which to take up a growth.
  plan.drains = is_relayed(spec) || takes_memory(current, plan.layout) ||
                !shape_of(spec).is_like(shape_of(buffer.record().spec()));
  return plan;
}

Blockers find_blockers(const ManagedBuffer& buffer, const Change& change, const ChangePlan& plan) {
  WorkerGroup& group = *buffer.group();
  const Shape now = shape_of(buffer.record().spec());
  const Shape next = shape_of(plan.record.spec());
  if (!change.options.has_participant() &&
      (now.dtype != next.dtype || now.num_experts != next.num_experts || now.top_k != next.top_k)) {
    return {{Blocker::kLasting,
             "its workers compute with its dtype, experts and top_k, so only their own resize() "
             "may change those"}};
  }
  if (!group.is_running()) {
    const bool can_change = buffer.record().persistent() && !group.has_started();
    return can_change ? Blockers() : Blockers{{Blocker::kPassing, "its ranks are joining"}};
  }
  Blockers blockers = find_memory_in_use(buffer, change, plan);
  const auto object = [&](RankSet ranks, Blocker::Kind kind, std::string_view words) {
    if (ranks != 0) blockers.push_back({kind, fmt::format(fmt::runtime(words), group.name(ranks))});
  };
  const RankSet staying = ~plan.layout.absent_ranks();
  object(group.absent() & staying, Blocker::kPassing,
         "{} did not come back after the daemon restarted");
  object(group.attached_where([](const Worker& worker) { return worker.unanswered > 0; }) & staying,
         Blocker::kPassing, "{} did not answer the last change, and may be stopped");
  if (change.kind == Change::kReset) {
    const RankSet missing = group.unreplaced(plan.incoming);
    object(missing & group.enrolled(), Blocker::kPassing, "no worker has joined in place of {}");
    if ((missing & ~group.enrolled()) != 0) {
      blockers.push_back({Blocker::kPassing, "no worker is waiting to join as " +
                                                 name_ranks(missing & ~group.enrolled())});
    }
    if (missing == 0 && (plan.incoming & ~group.enrolled()) != 0 && !change.is_collective() &&
        !change.options.force() && !group.has_failed()) {
      blockers.push_back({Blocker::kLasting,
                          "only its workers know where a step ends, and a newcomer's first call "
                          "would pair with their next; have them change the members, or force it "
                          "while they are between steps"});
    }
    if (plan.incoming != 0) add_rivals(blockers, group);
    if ((group.attached() & staying) == 0)
      blockers.push_back({Blocker::kLasting, "none of its workers would stay"});
  } else {
    object(group.vacant(), Blocker::kLasting, "it is without {}, so replace and reset first");
  }
  // Workers that ask together have finished their own operations.
  if (plan.drains && !change.is_collective())
    add_traffic(blockers, group, change.may_fail_traffic());
  return blockers;
}

void require_addresses(const WorkerGroup& group, const ChangePlan& plan) {
  for (int rank = 0; rank < group.world_size(); ++rank) {
    if (!includes(group.attached(), rank)) continue;
    const MemoryInUse& memory_in_use = group.page().memory_in_use[rank];
    for (const auto& [room_bytes, bytes] :
         {std::pair(load_sys(memory_in_use.staging_room_bytes), size_bytes(plan.layout.staging())),
          std::pair(load_sys(memory_in_use.arena_room_bytes), size_bytes(plan.layout.arena()))}) {
      if (room_bytes <= 0 || bytes <= room_bytes) continue;
      fail(ErrorCode::kOutOfMemory,
           "{} reserved addresses for {} when it joined, and {} is too much; join again",
           group.name(only(rank)), human_bytes(room_bytes), human_bytes(bytes));
    }
  }
}

Blockers find_memory_in_use(const ManagedBuffer& buffer, const Change& change,
                            const ChangePlan& plan) {
  Blockers blockers;
  if (!plan.drains || change.kind == Change::kReset) return blockers;
  const WorkerGroup& group = *buffer.group();
  const bool is_inline = group.membership.launch() == v1::LAUNCH_INLINE;
  const v1::Layout& current = buffer.storage()->layout();
  // What it will have when it is next resumed.
  const v1::Layout awake = plan_layout(plan.record.spec(), false, current.control_bytes());
  const std::int64_t usable_bytes = size_bytes(is_inline ? awake.slot() : awake.staging());
  // Only a worker that is inside the request can have its tensors moved or taken.
  const bool moves_arena = !change.is_collective() && !buffer.record().suspended() &&
                           plan.layout.arena().kept() < current.arena().chunk_bytes_size();
  const std::int64_t safe_bytes =
      moves_arena ? kept_bytes(plan.layout.arena()) : size_bytes(awake.arena());

  for (int rank = 0; rank < group.world_size(); ++rank) {
    if (!includes(group.attached(), rank)) continue;
    const MemoryInUse& memory_in_use = group.page().memory_in_use[rank];
    const std::int64_t pinned_bytes = load_sys(memory_in_use.pinned_bytes);
    const auto spoils_graph = [&](std::int64_t captured_bytes, std::int64_t left_bytes) {
      if (captured_bytes <= left_bytes) return false;
      const Signature call{load_sys(memory_in_use.captured_call.shape),
                           load_sys(memory_in_use.captured_call.call)};
      blockers.push_back(
          {Blocker::kLasting,
           fmt::format("{} has captured {}, which needs {} where {} would be left; force spoils "
                       "that graph",
                       group.name(only(rank)), describe_call(call), human_bytes(captured_bytes),
                       human_bytes(left_bytes))});
      return true;
    };
    if (change.kind == Change::kResize && !change.options.force() && !change.is_collective() &&
        !spoils_graph(load_sys(memory_in_use.captured_bytes), usable_bytes)) {
      spoils_graph(load_sys(memory_in_use.served_slot_bytes), size_bytes(awake.slot()));
    }
    if (pinned_bytes > safe_bytes) {
      blockers.push_back(
          {Blocker::kLasting,
           fmt::format(
               "{} has had tensors in the first {} of its arena, and only {} would stay; {}",
               group.name(only(rank)), human_bytes(pinned_bytes), human_bytes(safe_bytes),
               moves_arena ? "only the workers' own resize() or suspend() may unmap those"
                           : "drop them, or raise arena_bytes")});
    }
  }
  return blockers;
}

}  // namespace commd::daemon
