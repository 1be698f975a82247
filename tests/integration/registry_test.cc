// Seeded runs of requests against the registry, each checked against a model of what it must do.
#include "daemon/registry/registry.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <spdlog/spdlog.h>

#include <thread>

#include "proto/convert.h"
#include "tests/support/folder.h"

namespace commd::daemon {
namespace {

constexpr uid_t kAdmin = 5;
constexpr std::int64_t kMaxBuffers = 3;
constexpr std::int64_t kQuotaBytes = 12 * kMiB;

using Verdict = std::optional<ErrorCode>;

v1::BufferSpec spec_of(std::int64_t arena_mib) {
  return to_proto(1, {1, 1, DType::kFloat32}, arena_mib * kMiB);
}

/// The one rank of a buffer. It agrees to every change, and maps nothing.
class FakeWorker {
 public:
  FakeWorker(Registry& registry, Caller caller, const Key& key, std::int64_t arena_mib)
      : registry_(registry) {
    Join join;
    *join.mutable_key() = key.to_proto();
    *join.mutable_spec() = spec_of(arena_mib);
    join.set_layout_version(kLayoutVersion);
    join.set_join_timeout_ms(1000);
    join.mutable_device()->set_uuid("host");
    worker_ = std::make_shared<Worker>(caller, join, [] { return false; });
    try {
      registry.admission().join(worker_);
      registry.admission().await_ready(worker_, {});
    } catch (const Error&) {
      registry.admission().depart(*worker_, false);
      throw;
    }
    thread_ = std::jthread([this] {
      while (const auto step = worker_->outbox.pop(std::chrono::hours(1))) {
        v1::AttachRequest answer;
        if (step->has_prepare()) answer.mutable_prepared();
        if (step->has_hold()) answer.mutable_held();
        if (step->has_finish()) answer.mutable_finished();
        if (answer.step_case() != v1::AttachRequest::STEP_NOT_SET)
          registry_.admission().receive(*worker_, answer);
      }
    });
  }

  ~FakeWorker() {
    worker_->outbox.close();
    thread_.join();
    registry_.admission().depart(*worker_, cleanly);
  }
  FakeWorker(const FakeWorker&) = delete;
  FakeWorker& operator=(const FakeWorker&) = delete;

  bool cleanly = true;

 private:
  Registry& registry_;
  std::shared_ptr<Worker> worker_;
  std::jthread thread_;
};

struct Step {
  enum Kind : std::uint8_t {
    kCreate,
    kJoin,
    kResize,
    kSuspend,
    kResume,
    kDestroy,
    kForce,
    kLeave,
    kDie,
    kRestart,
    kKinds
  };

  int kind;
  int name;
  uid_t uid;
  std::int64_t arena_mib;
};

std::ostream& operator<<(std::ostream& out, const Step& step) {
  return out << "{kind " << step.kind << ", name " << step.name << ", uid " << step.uid << ", "
             << step.arena_mib << " MiB}";
}

class Model {
 public:
  struct Buffer {
    uid_t owner;
    bool persistent;
    std::int64_t first_mib;
    std::int64_t arena_mib;
    bool attached;
    bool suspended = false;

    /// Control words; then two slots, staging and the arena.
    [[nodiscard]] std::int64_t bytes() const {
      return 64 * kKiB + (suspended ? 0 : (2 * 1280 + 832) * kKiB + arena_mib * kMiB);
    }
    [[nodiscard]] bool admits(uid_t uid) const { return uid == owner || uid == kAdmin; }
  };

  Verdict take(const Step& step) {
    if (step.kind == Step::kRestart) {
      for (int name = 0; name < 4; ++name) take({Step::kLeave, name, 0, 0});
      return {};
    }
    const auto found = buffers.find(step.name);
    if (found == buffers.end()) return take_on_nothing(step);
    Buffer& buffer = found->second;
    if (step.kind == Step::kLeave || step.kind == Step::kDie) {
      buffer.attached = false;
      if (!buffer.persistent) buffers.erase(found);
      return {};
    }
    if (!buffer.admits(step.uid))
      return step.kind <= Step::kJoin ? ErrorCode::kPermissionDenied : take_on_nothing(step);
    if (step.kind <= Step::kJoin) {
      if (step.arena_mib != buffer.arena_mib && step.arena_mib != buffer.first_mib)
        return ErrorCode::kMismatch;
      if (step.kind == Step::kCreate ? !buffer.persistent : buffer.attached)
        return ErrorCode::kConflict;
      buffer.attached |= step.kind == Step::kJoin;
      return {};
    }
    if (step.kind == Step::kDestroy && buffer.attached) return ErrorCode::kConflict;
    if (step.kind >= Step::kDestroy) {
      buffers.erase(found);
      return {};
    }
    Buffer next = buffer;
    if (step.kind == Step::kResize) next.arena_mib = step.arena_mib;
    if (step.kind != Step::kResize) next.suspended = step.kind == Step::kSuspend;
    if (used_by(buffer.owner) - buffer.bytes() + next.bytes() > kQuotaBytes)
      return ErrorCode::kOutOfMemory;
    buffer = next;
    return {};
  }

  std::map<int, Buffer> buffers;

 private:
  Verdict take_on_nothing(const Step& step) {
    if (step.kind >= Step::kDestroy) return {};
    if (step.kind > Step::kJoin) return ErrorCode::kNotFound;
    const Buffer buffer{step.uid, step.kind == Step::kCreate, step.arena_mib, step.arena_mib,
                        step.kind == Step::kJoin};
    if (std::ssize(buffers) == kMaxBuffers || used_by(step.uid) + buffer.bytes() > kQuotaBytes)
      return ErrorCode::kOutOfMemory;
    buffers.emplace(step.name, buffer);
    return {};
  }

  [[nodiscard]] std::int64_t used_by(uid_t uid) const {
    std::int64_t bytes = 0;
    for (const auto& [name, buffer] : buffers) bytes += buffer.owner == uid ? buffer.bytes() : 0;
    return bytes;
  }
};

class Node {
 public:
  Node() { restart(); }

  Verdict take(const Step& step) {
    try {
      act(step, {"default", std::to_string(step.name)}, {step.uid, 1});
      return {};
    } catch (const Error& error) {
      return error.code();
    }
  }

  void require_like(const Model& model) {
    std::int64_t bytes = 0;
    for (const uid_t uid : {uid_t{3}, uid_t{4}, kAdmin}) {
      const std::vector<v1::Buffer> listed = registry_->list({uid, 1}, "");
      auto seen = listed.begin();
      for (const auto& [name, buffer] : model.buffers) {
        if (!buffer.admits(uid)) continue;
        RC_ASSERT(seen != listed.end());
        const v1::BufferState awake =
            buffer.attached ? v1::BUFFER_STATE_READY : v1::BUFFER_STATE_IDLE;
        RC_ASSERT(seen->key().name() == std::to_string(name));
        RC_ASSERT(seen->state() == (buffer.suspended ? v1::BUFFER_STATE_SUSPENDED : awake));
        RC_ASSERT(seen->spec().arena_bytes() == buffer.arena_mib * kMiB);
        RC_ASSERT(total_bytes(seen->memory()) == buffer.bytes());
        RC_ASSERT(seen->owner_uid() == buffer.owner);
        bytes += uid == kAdmin ? buffer.bytes() : 0;
        ++seen;
      }
      RC_ASSERT(seen == listed.end());
    }
    RC_ASSERT(registry_->device_uses().at(0).used_bytes() == bytes);
  }

 private:
  void act(const Step& step, const Key& key, Caller caller) {
    v1::CreateBufferRequest request;
    Change change{step.kind == Step::kSuspend ? Change::kSuspend : Change::kResume};
    switch (step.kind) {
      case Step::kCreate:
        *request.mutable_key() = key.to_proto();
        *request.mutable_spec() = spec_of(step.arena_mib);
        registry_->create(caller, request);
        break;
      case Step::kJoin:
        workers_.emplace(step.name,
                         std::make_unique<FakeWorker>(*registry_, caller, key, step.arena_mib));
        break;
      case Step::kResize:
        change.kind = Change::kResize;
        change.sizes.set_arena_bytes(step.arena_mib * kMiB);
        [[fallthrough]];
      case Step::kSuspend:
      case Step::kResume:
        registry_->change(caller, key, change, [] { return false; });
        break;
      case Step::kDestroy:
      case Step::kForce:
        if (registry_->destroy(caller, key, step.kind == Step::kForce)) workers_.erase(step.name);
        break;
      case Step::kRestart:
        restart();
        break;
      default:
        if (auto worker = workers_.extract(step.name))
          worker.mapped()->cleanly = step.kind == Step::kLeave;
    }
  }

  void restart() {
    workers_.clear();
    registry_.reset();
    registry_ = std::make_unique<Registry>(host_platform(), config_, tokens_, folder_ / "state");
  }

  testing::Folder folder_;
  Config config_{.grace = {},
                 .admin_uids = {kAdmin},
                 .limits = {.buffers = kMaxBuffers, .bytes_per_uid = kQuotaBytes}};
  Tokens tokens_;
  std::unique_ptr<Registry> registry_;
  std::map<int, std::unique_ptr<FakeWorker>> workers_;
};

void follows_the_model() {
  const auto any = [](auto low, auto high) {
    return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high));
  };
  const auto step =
      rc::gen::construct<Step>(any(0, int{Step::kKinds}), any(0, 4), any(uid_t{3}, kAdmin + 1),
                               rc::gen::element<std::int64_t>(0, 1, 6));
  Model model;
  Node node;
  for (const Step& next : *rc::gen::container<std::vector<Step>>(step)) {
    const Verdict expected = model.take(next);
    const Verdict got = node.take(next);
    RC_ASSERT(static_cast<int>(got.value_or(ErrorCode{99})) ==
              static_cast<int>(expected.value_or(ErrorCode{99})));
    node.require_like(model);
  }
}

TEST(Registry, FollowsItsModel) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread yet
  setenv("RC_PARAMS", "seed=1 max_success=300 max_size=150", 0);
  spdlog::set_level(spdlog::level::err);
  EXPECT_TRUE(rc::check(follows_the_model));
}

}  // namespace
}  // namespace commd::daemon
