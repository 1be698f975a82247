#include "daemon/memory/storage.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <bit>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

UniqueFd checked_page(UniqueFd fd) {
  host_platform().check_foreign(fd.get(), SharedPage::kBytes);
  return fd;
}

UniqueFd make_doorbell() {
  UniqueFd doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!doorbell) fail_errno("create an eventfd");
  return doorbell;
}

}  // namespace

Page::Page() : Page(host_platform().allocate(0, SharedPage::kBytes), make_doorbell()) {}

Page::Page(UniqueFd page_fd, UniqueFd doorbell_fd)
    : fd(checked_page(std::move(page_fd))),
      doorbell(std::move(doorbell_fd)),
      view(host_platform(), 0, fd) {}

Storage::Storage(Platform& platform, std::vector<int> devices, const v1::Layout& layout,
                 std::shared_ptr<const Page> page)
    : platform_(platform),
      devices_(std::move(devices)),
      layout_(with_nothing_kept(layout)),
      page_(std::move(page)),
      ranks_(devices_.size()) {
  for (Rank& rank : ranks_) {
    for (const Region region : kRegions) {
      rank.regions.at(static_cast<int>(region))
          .resize(region_of(layout, region).chunk_bytes_size());
    }
  }
}

std::shared_ptr<Storage> Storage::create(Platform& platform, std::vector<int> devices,
                                         const v1::Layout& layout) {
  auto storage =
      std::make_shared<Storage>(platform, std::move(devices), layout, std::make_shared<Page>());
  storage->allocate(layout, first_ranks(static_cast<int>(storage->ranks_.size())));
  return storage;
}

std::shared_ptr<Storage> Storage::changed(std::vector<int> devices, const v1::Layout& next,
                                          RankSet renewed) const {
  auto storage = std::make_shared<Storage>(platform_, std::move(devices), next, page_);
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (includes(next.absent_ranks(), rank)) continue;
    storage->ranks_[rank].control = ranks_[rank].control;
    for (const Region region : kRegions) {
      const auto index = static_cast<int>(region);
      std::copy_n(ranks_[rank].regions.at(index).begin(), region_of(next, region).kept(),
                  storage->ranks_[rank].regions.at(index).begin());
    }
  }
  storage->allocate(next, renewed);
  return storage;
}

void Storage::allocate(const v1::Layout& next, RankSet renewed) {
  const RankSet others = first_ranks(static_cast<int>(ranks_.size())) & ~renewed;
  std::vector<ChunkPlace> places;
  std::int64_t bytes = 0;
  const auto add = [&](const ChunkPlace& place) {
    places.push_back(place);
    bytes += place.bytes;
  };
  for_each_chunk(layout_, ChunkOwners::all_of(renewed), add);
  for_each_chunk(next, ChunkOwners::all_of(others), add);

  int device = std::ranges::max(devices_);
  const auto make = [&](int rank, std::int64_t chunk_bytes) {
    device = devices_.at(rank);
    return std::make_shared<const UniqueFd>(platform_.allocate(device, chunk_bytes));
  };
  try {
    platform_.check_room(bytes);
    for (const ChunkPlace& place : places) chunk_at(place) = make(place.rank, place.bytes);
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (includes(renewed & ~next.absent_ranks(), rank))
        ranks_[rank].control = make(rank, layout_.control_bytes());
    }
  } catch (const Error& error) {
    fail(error.code(), "no room for {} x {} (set by max_tokens and arena_bytes) on {}: {}",
         std::ssize(ranks_) - std::popcount(next.absent_ranks()), human_bytes(rank_bytes()),
         platform_.devices().at(device).uuid(), error.what());
  }
}

void Storage::adopt(int rank, ChunkOwners owners, std::span<UniqueFd> fds) {
  auto next = fds.begin();
  const auto take = [&](std::int64_t bytes) {
    platform_.check_foreign(next->get(), bytes);
    return std::make_shared<const UniqueFd>(std::move(*next++));
  };
  ranks_.at(rank).control = take(layout_.control_bytes());
  for_each_chunk(layout_, owners,
                 [&](const ChunkPlace& place) { chunk_at(place) = take(place.bytes); });
}

std::int64_t Storage::rank_bytes() const { return total_bytes(memory_use(layout_)); }

Storage::Chunk& Storage::chunk_at(const ChunkPlace& place) {
  return ranks_.at(place.rank).regions.at(static_cast<int>(place.region)).at(place.index);
}

const UniqueFd& Storage::chunk(const ChunkPlace& place) const {
  const Chunk& chunk =
      ranks_.at(place.rank).regions.at(static_cast<int>(place.region)).at(place.index);
  if (!chunk) fail(ErrorCode::kInternal, "rank {} has not handed its memory back", place.rank);
  return *chunk;
}

std::vector<int> Storage::chunk_fds(const v1::Layout& layout, ChunkOwners owners) const {
  std::vector<int> fds;
  for_each_chunk(layout, owners,
                 [&](const ChunkPlace& place) { fds.push_back(chunk(place).get()); });
  return fds;
}

std::vector<int> Storage::granted_fds(int rank, ChunkOwners owners) const {
  std::vector<int> fds = chunk_fds(layout_, owners);
  fds.insert(fds.begin(), {page_->fd.get(), page_->doorbell.get(), control(rank).get()});
  return fds;
}

}  // namespace commd::daemon
