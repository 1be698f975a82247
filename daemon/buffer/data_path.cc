#include "daemon/buffer/data_path.h"

#include "proto/convert.h"

namespace commd::daemon {
namespace {

class LocalPath final : public DataPath {
 public:
  LocalPath(Executor& executor, std::string label)
      : executor_(executor), label_(std::move(label)) {}

  Loaded load(Lock& lock, const std::shared_ptr<const Storage>& storage, const v1::Membership& next,
              GpuShare share, bool can_run) override {
    if (!can_run) return {};
    const std::shared_ptr earlier = next.layout().slot().kept() > 0 ? served_ : nullptr;
    return {.served = unlocked(lock, [&] {
              return executor_.load(storage, label_, share, shape_of(next.spec()), earlier.get());
            })};
  }

  void start(const Loaded& loaded, const v1::Membership& /*membership*/,
             const std::string& /*join_token*/, Clock::time_point /*deadline*/) override {
    served_ = loaded.served;
    executor_.hand_over(nullptr, served_.get(), [] { return true; });
  }

  void stop() override { served_.reset(); }

  bool hand_over(Loaded& loaded, bool /*resets*/, const Commit& commit) override {
    if (!executor_.hand_over(served_.get(), loaded.served.get(), commit)) return false;
    served_ = std::move(loaded.served);
    return true;
  }

  [[nodiscard]] bool is_started() const override { return served_ != nullptr; }

  [[nodiscard]] std::string multicast_obstacle() const override {
    return served_ ? served_->multicast().obstacle : "no operation can run";
  }

  [[nodiscard]] std::optional<std::uint64_t> lingered() const override {
    return served_ ? std::optional(served_->persistent_kernel().operations()) : std::nullopt;
  }

 private:
  Executor& executor_;
  std::string label_;
  std::shared_ptr<ServedBuffer> served_;  // Null while no operation can run.
};

class RelayPath final : public DataPath {
 public:
  RelayPath(RelayManager& relays, std::string name) : relays_(relays), name_(std::move(name)) {}

  Loaded load(Lock& lock, const std::shared_ptr<const Storage>& storage, const v1::Membership& next,
              GpuShare share, bool can_run) override {
    if (!can_run && !next.suspended()) return {storage};
    relays_.nccl();
    return {storage, nullptr, unlocked(lock, [&] { return relays_.load(storage, next, share); })};
  }

  void start(const Loaded& loaded, const v1::Membership& membership, const std::string& join_token,
             Clock::time_point deadline) override {
    relayed_ = relays_.start(name_, membership, loaded.storage, loaded.lanes, join_token, deadline);
  }

  void stop() override { relayed_.reset(); }

  void agree(Lock& lock, const std::string& topic, Clock::time_point deadline) override {
    if (!relayed_) return;
    // Not a copy of `relayed_`, which would keep it from stopping.
    unlocked(lock, [&, held = relayed_->shared_from_this()] { held->meet(topic, deadline); });
  }

  /// A reset makes new communicators, so the old ones stop here.
  bool hand_over(Loaded& loaded, bool resets, const Commit& commit) override {
    if (resets) relayed_.reset();
    if (!relayed_) return commit();
    if (relayed_->hand_over(std::move(loaded.lanes), commit)) return true;
    const Error error(ErrorCode::kTimeout,
                      "a worker gave up on a change that other nodes may have made; reset it");
    relayed_->fail_buffer(error);
    throw Error(error);
  }

  void restart(const Loaded& loaded, const v1::Membership& membership,
               const std::string& join_token, Clock::time_point deadline) override {
    start(loaded, membership, join_token, deadline);
  }

  [[nodiscard]] bool is_started() const override { return relayed_ != nullptr; }
  [[nodiscard]] bool is_linked() const override { return !relayed_ || relayed_->is_linked(); }

  [[nodiscard]] std::string multicast_obstacle() const override {
    return "its traffic goes over NCCL";
  }

  void describe(v1::Buffer& buffer) const override {
    if (relayed_) buffer.mutable_relay()->set_sent_bytes(relayed_->sent_bytes());
  }

 private:
  RelayManager& relays_;
  std::string name_;
  std::shared_ptr<RelayedBuffer> relayed_;
};

}  // namespace

std::shared_ptr<DataPath> DataPath::make(Services& services, const Key& key,
                                         const v1::Membership& membership) {
  if (is_relayed(membership.spec())) return std::make_shared<RelayPath>(services.relays, key.name);
  if (membership.launch() == v1::LAUNCH_INLINE) return std::make_shared<DataPath>();
  return std::make_shared<LocalPath>(services.executor, key.label());
}

}  // namespace commd::daemon
