// A token crosses to an island once, on its own lane, and the island's ranks read it from there.
// On the way back, that lane sums the island's rows for it. The CPU reads how many there are, so
// no padding crosses.
#include <algorithm>

#include "daemon/relay/trip.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/ipc/relay.h"

namespace commd::daemon {
namespace {

class RelayedMoe {
 public:
  explicit RelayedMoe(Trip& trip)
      : trip_(trip),
        lanes_(trip.lanes()),
        topology_(lanes_.topology),
        room_(room_of(topology_, shape_of(lanes_.spec))) {}

  void run() {
    for (int local = 0; local < lanes_.size(); ++local) calls_.push_back(read_post(local));
    calls_.front().op.kind == OpKind::kCombine ? combine() : dispatch();
  }

 private:
  using Size = std::function<std::int64_t(int from, int to_island)>;

  [[nodiscard]] relay::MoeCall read_post(int local) const {
    const Lanes::Lane& lane = lanes_[local];
    const Post& post = trip_.post(local);
    const MoeOp op = post.decode_moe(lane.operands.regions(), lane.rank, topology_.world_size());
    room_.require_fit(op);
    relay::MoeCall call{op,
                        plan_records(op),
                        room_,
                        {},
                        lane.group.status,
                        lane.tally,
                        {local, lanes_.size(), trip_.operation(), post.signature}};
    for (int peer = 0; peer < topology_.lanes; ++peer)
      call.memories[peer] = lanes_[lanes_.beside(local, peer)].relay->base();
    return call;
  }

  template <class... Jobs, class Base>
  void run_jobs(int local, const Base& base) const {
    (trip_.queue(local).run(Jobs{base}), ...);
  }

  void agree() {
    trip_.settle();
    std::vector<RankClaim> own;
    for (int local = 0; local < lanes_.size(); ++local) {
      const relay::MoeCall& call = calls_[local];
      const relay::Tally& tally = lanes_.findings().tallies[local];
      if (call.op.at[MoeOp::kOldHandle] != nullptr && tally.stamp == 0) {
        fail_invalid(
            "{}: the handle of rank {} is stale: its dispatch failed or has not run, or its "
            "memory was reused",
            failed(), call.op.rank);
      }
      RankClaim& claim = own.emplace_back(RankClaim{
          call.waiter.signature, call.plan.offer.planes, 0, call.op.tokens, call.op.max_tokens,
          tally.stamp,
          HandleHead::make_stamp(trip_.operation(), Clock::now().time_since_epoch().count())});
      for (int island = 0; island < topology_.islands; ++island)
        claim.counts[island] = {tally.own_tokens[island], tally.parts[island]};
    }
    claims_ = trip_.agree(own, 0);

    const auto most = std::ranges::max_element(claims_, {}, &RankClaim::tokens);
    for (int rank = 0; const RankClaim& claim : claims_) {
      if (claim.stamp != claims_[0].stamp) refuse_handles(0, rank);
      if (most->tokens > claim.max_tokens) {
        fail_invalid("{}: rank {} sent {} tokens to a rank that called with max_tokens {}",
                     failed(), most - claims_.begin(), most->tokens, claim.max_tokens);
      }
      ++rank;
    }
    most_tokens_ = most->tokens;
    // Widths are compared by a hash, so each call is held to the boxes by itself.
    for (relay::MoeCall call : calls_) {
      call.op.tokens = most_tokens_;
      room_.require_fit(call.op);
    }
  }

  [[nodiscard]] std::string failed() const {
    return fmt::format("{} #{} failed", name_of(calls_.front().op.kind), trip_.operation());
  }

  [[noreturn]] void refuse_handles(int one, int other) const {
    fail_invalid("{}: ranks {}, {} passed handles of different dispatches, so one is stale",
                 failed(), one, other);
  }

  [[nodiscard]] int partner(int rank, int island) const {
    return island * topology_.lanes + topology_.lane_of(rank);
  }

  /// Each rank sends `size(rank, island)` bytes from `offset` in each box.
  void trade_boxes(std::int64_t offset, const Size& size) const {
    const auto for_others = [&](int local, auto visit) {
      const int rank = lanes_[local].rank;
      for (int island = 0; island < topology_.islands; ++island) {
        if (island != topology_.island_of(rank)) visit(rank, island);
      }
    };
    Trip::Traffic traffic;
    for (int local = 0; local < lanes_.size(); ++local) {
      for_others(local, [&](int rank, int island) {
        traffic.sent += size(rank, island);
        traffic.received += size(partner(rank, island), topology_.island_of(rank));
      });
    }
    const auto calls = [&](int local, const nccl::Communicator& rail) {
      std::byte* memory = lanes_[local].relay->base() + offset;
      for_others(local, [&](int rank, int island) {
        const int own = topology_.island_of(rank);
        if (const std::int64_t bytes = size(rank, island); bytes > 0)
          rail.send(memory + room_.outbox(island), bytes, island);
        if (const std::int64_t bytes = size(partner(rank, island), own); bytes > 0)
          rail.receive(memory + room_.inbox(island, own), bytes, island);
      });
    };
    trip_.cross(calls, traffic);
  }

  void dispatch() {
    using namespace relay;
    for (int local = 0; local < lanes_.size(); ++local)
      run_jobs<ReadIds, NumberOwnTokens, FindLargest, Pack>(local, calls_[local]);
    agree();
    const MoeCall& first = calls_.front();
    trade_boxes(0, [&](int from, int to) {
      const RankClaim& claim = claims_[from];
      return MoeRoom::table_bytes(claim.tokens, first.op.top_k) +
             std::int64_t{claim.counts[to].own_tokens} * first.plan.record_bytes;
    });
    trip_.deliver([&](int local) {
      const MoeCall& call = calls_[local];
      Arrival arrival{call, claims_[0].new_stamp,
                      lanes_[local].loads + ExpertLoads::start(local, call.plan.first_expert),
                      most_tokens_};
      std::ranges::transform(claims_, arrival.tokens, &RankClaim::tokens);
      run_jobs<FetchChoices, NumberArrivals, PlaceRuns>(local, arrival);
      if (call.op.kind == OpKind::kDispatch) run_jobs<Unpack, MarkUnused>(local, arrival);
    });
  }

  [[nodiscard]] relay::Departure departure(int local) const {
    relay::Departure made{calls_[local]};
    for (int lane = 0; lane < topology_.lanes; ++lane) {
      const relay::MoeCall& peer = calls_[lanes_.beside(local, lane)];
      const std::int32_t* handle = peer.op.as<std::int32_t>(MoeOp::kOldHandle);
      made.holdings[lane] = {handle + peer.plan.handle.choice_rows,
                             handle + peer.plan.handle.choice_weights, peer.op.at[MoeOp::kInput],
                             peer.op.rows, peer.op.max_tokens};
    }
    return made;
  }

  void combine() {
    using namespace relay;
    const MoeCall& first = calls_.front();
    const bool given = first.op.weighting == Weighting::kGiven;
    for (int local = 0; local < lanes_.size(); ++local) {
      run_jobs<ReadOwnIds, NumberOwnTokens>(local, calls_[local]);
      run_jobs<FindTerms, NumberParts>(local, departure(local));
      if (!given) run_jobs<SumTerms>(local, departure(local));
    }
    agree();
    for (int rank = 0; rank < topology_.world_size(); ++rank) {
      for (int island = 0; island < topology_.islands; ++island) {
        const int summer = partner(rank, island);
        if (claims_[rank].counts[island].own_tokens !=
            claims_[summer].counts[topology_.island_of(rank)].parts)
          refuse_handles(rank, summer);
      }
    }
    if (given) {
      trade_boxes(0, [&](int from, int to) {
        const RankClaim& claim = claims_[from];
        return claim.counts[to].own_tokens == 0 ? 0 : claim.tokens * first.op.top_k * 4;
      });
      for (int local = 0; local < lanes_.size(); ++local)
        run_jobs<SumTerms>(local, departure(local));
      trip_.settle();
    }
    trade_boxes(room_.parts_offset(), [&](int from, int to) {
      return std::int64_t{claims_[from].counts[to].parts} * first.plan.record_bytes;
    });
    trip_.deliver([&](int local) { run_jobs<SumIslands>(local, departure(local)); });
  }

  Trip& trip_;
  const Lanes& lanes_;
  const relay::Topology topology_;
  const relay::MoeRoom room_;
  std::vector<relay::MoeCall> calls_;
  std::span<const RankClaim> claims_;
  int most_tokens_ = 0;
};

}  // namespace

void relay_moe(Trip& trip) { RelayedMoe(trip).run(); }

}  // namespace commd::daemon
