#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "commd/error.h"
#include "daemon/executor.h"
#include "daemon/launch_choice.h"

namespace commd::daemon {

/// One group of workers on a buffer, from the first one's Join until the last one has gone.
/// The registry's mutex guards it.
class Session {
 public:
  Session(Key key, v1::BufferSpec spec);

  /// Throws if the rank is taken or the specs differ.
  void admit(const Join& join);
  /// Once all have joined: the daemon's number for each rank's device.
  [[nodiscard]] std::vector<int> devices(const Platform& platform) const;
  /// Once all have joined: chooses the launch mode and gets ready to serve.
  void start(Platform& platform, Executor& executor, std::shared_ptr<const Storage> storage);
  void mark_mapped(int rank) { mapped_ |= RankSet{1} << rank; }
  /// A rank of a ready session goes. Unless it does so `cleanly`, the buffer fails.
  void depart(int rank, bool cleanly);
  /// Fails running and future operations.
  void abort(FaultKind kind, RankSet culprits = 0);
  /// Lets go of the memory. Ranks that are still joining get `verdict`.
  void end(Error verdict);

  [[nodiscard]] const Key& key() const { return key_; }
  [[nodiscard]] const v1::BufferSpec& spec() const { return spec_; }
  [[nodiscard]] const LaunchChoice& choice() const { return choice_; }
  [[nodiscard]] const std::shared_ptr<const Storage>& storage() const { return storage_; }
  [[nodiscard]] const std::optional<Error>& verdict() const { return verdict_; }
  [[nodiscard]] RankSet attached() const { return joined_ & ~departed_; }
  [[nodiscard]] RankSet not_joined() const { return everyone() & ~joined_; }
  [[nodiscard]] RankSet not_mapped() const { return everyone() & ~mapped_; }
  [[nodiscard]] v1::BufferState state() const;

  /// Adds what the session knows to a description of its buffer.
  void describe(v1::Buffer& buffer) const;

 private:
  [[nodiscard]] RankSet everyone() const { return (RankSet{1} << spec_.world_size()) - 1; }

  Key key_;
  v1::BufferSpec spec_;
  std::vector<Join> joins_;
  RankSet joined_ = 0;
  RankSet mapped_ = 0;
  RankSet departed_ = 0;
  LaunchChoice choice_;
  std::optional<Error> verdict_;
  std::shared_ptr<const Storage> storage_;
  std::shared_ptr<void> served_;
};

}  // namespace commd::daemon
