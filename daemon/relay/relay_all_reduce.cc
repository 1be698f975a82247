// Each lane sums its parts of the rows within the island, and its rail sums those across islands.
// Every rank then fetches the other lanes' parts, and runs the epilogue by itself.
#include "daemon/relay/trip.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"

namespace commd::daemon {
namespace {

class RelayedAllReduce {
 public:
  explicit RelayedAllReduce(Trip& trip)
      : trip_(trip), lanes_(trip.lanes()), topology_(lanes_.topology) {}

  void run() {
    read_posts();
    const AllReduceOp& op = ops_.front();
    parts_ = {.lanes = topology_.lanes, .row_bytes = static_cast<int>(op.row_bytes())};
    if (!op.is_split() && op.tokens > 0 && op.tensor_bytes() <= std::ssize(trip_.cargo())) {
      sum_in_round();
    } else {
      use_rails();
    }
    trip_.deliver([&](int local) { deliver(local); });
  }

 private:
  /// Each node's part of a small sum rides along with its claims, which saves two trips.
  void sum_in_round() {
    const AllReduceOp& op = ops_.front();
    parts_.ends[parts_.count++] = static_cast<int>(op.tokens);
    trip_.queue(0).run(sum_of_island(0, trip_.cargo().data()));
    trip_.settle();
    trip_.agree(claims_, op.tensor_bytes());
    relay::SumParts job{parts_, op.dtype, 0, tensor(0), topology_.islands};
    for (int node = 0; node < topology_.islands; ++node) job.inputs[node] = trip_.cargo_of(node);
    trip_.queue(0).run(job);
    for (int local = 1; local < lanes_.size(); ++local) trip_.queue(local).follow(trip_.queue(0));
  }

  void use_rails() {
    const AllReduceOp& op = ops_.front();
    if (!op.is_split()) cut_by_lane();
    // A scatter's parts are not known before the nodes have agreed.
    if (!op.scatters()) stage();
    const std::span<const RankClaim> claims = trip_.agree(claims_, 0);
    if (op.is_split()) cut_by_rank(claims);
    if (op.tokens == 0) return;
    if (op.scatters()) stage();
    trip_.settle();
    cross();
  }

  void read_posts() {
    for (int local = 0; local < lanes_.size(); ++local) {
      const AllReduceOp& op = ops_.emplace_back(trip_.post(local).decode(
          lanes_[local].operands.regions(), Split::kRelayedRank, Split::kRelayedParts));
      if (op.experts.replace_input() || op.tokens != ops_.front().tokens ||
          op.tensor_bytes() > lanes_[local].relay->bytes())
        fail_invalid("rank {} posted a descriptor that is not valid", lanes_[local].rank);
      const AllReduceOp::Range own = op.gathers() ? op.input_range() : op.output_range();
      claims_.push_back({trip_.post(local).signature, static_cast<std::uint32_t>(op.tokens),
                         static_cast<int>(own.first), static_cast<int>(own.count)});
    }
  }

  /// A small call leaves most rails idle, since each costs a launch.
  void cut_by_lane() {
    constexpr std::int64_t kLeastPartBytes = 128 * kKiB;
    const AllReduceOp& op = ops_.front();
    const std::int64_t rows = std::max(ceil_div<std::int64_t>(op.tokens, topology_.lanes),
                                       ceil_div(kLeastPartBytes, op.row_bytes()));
    for (; parts_.count < topology_.lanes; ++parts_.count)
      parts_.ends[parts_.count] = static_cast<int>(std::min((parts_.count + 1) * rows, op.tokens));
  }

  void cut_by_rank(std::span<const RankClaim> claims) {
    std::int64_t end = 0;
    for (const RankClaim& claim : claims) {
      const int rank = parts_.count++;
      const bool follows = claim.first == end;
      end += claim.tokens;
      if (!follows || (parts_.count == std::ssize(claims) && end != ops_.front().tokens)) {
        fail(ErrorCode::kMismatch,
             "ranks disagree at #{}: rank {} and those before it called {} with different counts",
             trip_.operation(), rank, describe_call(claim.signature));
      }
      parts_.ends[rank] = static_cast<int>(end);
    }
  }

  [[nodiscard]] std::byte* tensor(int local) const { return lanes_[local].relay->base(); }

  void stage() {
    for (int local = 0; local < lanes_.size(); ++local) {
      const AllReduceOp& op = ops_[local];
      if (op.gathers()) {
        trip_.queue(local).copy(tensor(local) + op.input_range().first * op.row_bytes(), op.input,
                                op.input_bytes());
        continue;
      }
      if (op.scatters() || part_bytes(topology_.lane_of(local)) > 0)
        trip_.queue(local).run(sum_of_island(local, tensor(local)));
    }
  }

  [[nodiscard]] relay::SumParts sum_of_island(int local, std::byte* to) const {
    relay::SumParts job{parts_, ops_[local].dtype, topology_.lane_of(local), to, topology_.lanes};
    for (int lane = 0; lane < topology_.lanes; ++lane)
      job.inputs[lane] = ops_[lanes_.beside(local, lane)].input;
    return job;
  }

  [[nodiscard]] std::int64_t part_bytes(int part) const {
    return std::int64_t{parts_.ends[part] - parts_.first(part)} * parts_.row_bytes;
  }

  void cross() {
    const AllReduceOp& op = ops_.front();
    const int islands = topology_.islands;
    // As over a ring.
    const std::int64_t each = op.tensor_bytes() * (islands - 1) * (op.is_split() ? 1 : 2) / islands;
    const std::int64_t bytes = each * lanes_.size() / topology_.lanes;
    trip_.cross(
        [&](int local, const nccl::Communicator& rail) {
          for (int part = topology_.lane_of(local); part < parts_.count; part += topology_.lanes) {
            std::byte* rows = tensor(local) + parts_.first(part) * op.row_bytes();
            const std::int64_t size = part_bytes(part);
            if (size == 0) continue;
            if (op.gathers()) rail.broadcast(rows, size, topology_.island_of(part));
            if (op.scatters()) rail.reduce(rows, size, op.dtype, topology_.island_of(part));
            if (!op.is_split()) rail.all_reduce(rows, size, op.dtype);
          }
        },
        {bytes, bytes});
  }

  void deliver(int local) const {
    AllReduceOp op = ops_[local];
    const Queue& queue = trip_.queue(local);
    if (op.tokens == 0) return;
    if (op.scatters()) {
      const AllReduceOp::Range own = op.output_range();
      return queue.copy(op.output, tensor(local) + own.first * op.row_bytes(),
                        own.count * op.row_bytes());
    }
    relay::CollectParts job{parts_, op.has_residual() ? tensor(local) : op.output};
    for (int lane = 0; lane < topology_.lanes; ++lane)
      job.tensors[lane] = tensor(lanes_.beside(local, lane));
    // The epilogue can read the sum where it lies if one lane has all of it.
    const bool is_whole = topology_.lanes == 1 || parts_.ends[0] == op.tokens;
    if (!is_whole || !op.has_residual()) queue.run(job);
    if (!op.has_residual()) return;
    op.input = is_whole ? job.tensors[0] : job.to;
    if (op.gathers()) op.kind = OpKind::kAllReduceSandwich;
    op.algorithm = Algorithm::kOneShot;
    op.experts = {};
    op.split = {};
    queue.run(op, lanes_[local].group, lanes_.share, trip_.early_completion(local));
  }

  Trip& trip_;
  const Lanes& lanes_;
  const relay::Topology topology_;
  std::vector<AllReduceOp> ops_;
  std::vector<RankClaim> claims_;
  relay::Parts parts_;
};

}  // namespace

void relay_all_reduce(Trip& trip) { RelayedAllReduce(trip).run(); }

}  // namespace commd::daemon
