#include "kernels/quant/host.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/core/host_formats.h"
#include "kernels/moe/host_records.h"
#include "kernels/relay/jobs.h"

namespace commd::relay {
namespace {

/// It moves a record whole, as its first piece.
struct Thread {
  static constexpr int kSize = 1;
  [[nodiscard]] int lane() const { return 0; }
  void sync() const {}

  template <class Has, class Take>
  [[nodiscard]] int number(int count, Has has, Take take) const {
    int total = 0;
    for (int index = 0; index < count; ++index) take(index, has(index) ? total++ : -1);
    return total;
  }

  void copy(std::byte* to, const std::byte* from, int bytes) const { std::memcpy(to, from, bytes); }

  template <class ForTerms>
  void sum(DType dtype, int bytes, std::byte* to, ForTerms for_terms) const {
    std::array<Term, 2 + kMaxIslands> terms;
    std::size_t count = 0;
    for_terms([&](const std::byte* row, float weight) { terms.at(count++) = {row, weight}; });
    host::sum_terms(dtype, std::span(terms).first(count),
                    bytes / static_cast<int>(element_bytes(dtype)), to);
  }

  void raise_largest(std::uint32_t& largest, const MoeOp& op, const std::byte* row) const {
    largest = std::max(largest, quant::find_largest(op.dtype, row, op.hidden));
  }

  void write_record(const MoeOp& op, const MoePlan& plan, std::int64_t token, int piece,
                    std::uint32_t largest, std::byte* record) const {
    if (piece == 0) host::write_record(op, plan, token, largest, record);
  }

  void read_record(const MoeOp& op, const MoePlan& plan, const std::byte* record, int piece,
                   const WeightedRow* targets, int count) const {
    for (int index = 0; piece == 0 && index < count; ++index)
      host::read_record(op, plan, record, targets[index].row, targets[index].weight);
  }
};

}  // namespace

void run_on_host(const Job& job) {
  [[maybe_unused]] const host::DefaultArithmetic arithmetic;
  std::visit(
      [](const auto& work) {
        for (std::int64_t item = 0, items = work.items(); item < items; ++item)
          work(Thread(), item);
      },
      job);
}

}  // namespace commd::relay
