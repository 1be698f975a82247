#include "daemon/server/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>

#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

Labels with(Labels labels, const char* name, std::string_view value) {
  labels.push_back({name, std::string(value)});
  return labels;
}

template <class Number>
void add(MetricFamily& family, Labels labels, Number value) {
  ClientMetric& metric = family.metric.emplace_back();
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = static_cast<double>(value);
}

void add(MetricFamily& family, Labels labels, const Latencies& latencies) {
  ClientMetric& metric = family.metric.emplace_back();
  metric.label = std::move(labels);
  metric.histogram.sample_sum = latencies.sum_s;
  for (std::size_t i = 0; i < latencies.counts.size(); ++i) {
    metric.histogram.sample_count += latencies.counts.at(i);
    metric.histogram.bucket.push_back(
        {metric.histogram.sample_count, i < Latencies::kBoundsS.size()
                                            ? Latencies::kBoundsS.at(i)
                                            : std::numeric_limits<double>::infinity()});
  }
}

/// The families of one scrape.
struct Families {
  MetricFamily used{"commd_device_used_bytes", "Memory of all buffers.", MetricType::Gauge};
  MetricFamily pinned{"commd_device_pinned_bytes",
                      "Memory of destroyed buffers or of former members that workers still map.",
                      MetricType::Gauge};
  MetricFamily limit{"commd_device_limit_bytes", "limits.bytes_per_device.", MetricType::Gauge};
  MetricFamily user_used{"commd_user_used_bytes", "Memory of a uid's buffers.", MetricType::Gauge};
  MetricFamily user_limit{"commd_user_limit_bytes", "A uid's quota.", MetricType::Gauge};
  MetricFamily faults{"commd_faults_total", "Buffers that failed, by cause.", MetricType::Counter};
  MetricFamily state{"commd_buffer_state", "1 for the state that a buffer is in.",
                     MetricType::Gauge};
  MetricFamily bytes{"commd_buffer_bytes", "A buffer's memory, over all ranks.", MetricType::Gauge};
  MetricFamily latency{"commd_operation_seconds", "Operations, from a rank's start to its end.",
                       MetricType::Histogram};
  MetricFamily operations{"commd_operations_total", "Operations begun.", MetricType::Counter};
  MetricFamily lingered{"commd_lingered_operations_total",
                        "Operations that needed no launch, since a kernel lingered.",
                        MetricType::Counter};
  MetricFamily input{"commd_input_bytes_total", "Bytes given to operations.", MetricType::Counter};
  MetricFamily lag{"commd_rank_lag_operations", "How far a rank is behind the foremost.",
                   MetricType::Gauge};
  MetricFamily late{"commd_rank_late", "1 if another rank has waited a second for this one.",
                    MetricType::Gauge};
  MetricFamily delay{"commd_rank_delay_seconds_total",
                     "How long all other ranks have waited for this one alone.",
                     MetricType::Counter};
  MetricFamily info{"commd_buffer_info", "1, with what a drop-in's buffer serves.",
                    MetricType::Gauge};
  MetricFamily member{"commd_rank_member", "1 if an elastic buffer's operations include the rank.",
                      MetricType::Gauge};
  MetricFamily version{"commd_members_version", "Rises with each change of members.",
                       MetricType::Gauge};
  MetricFamily tokens{"commd_expert_tokens_total", "Tokens that chose an expert.",
                      MetricType::Counter};
  MetricFamily dropped{"commd_dropped_choices_total",
                       "A rank's choices of experts that were on no member.", MetricType::Counter};

  void add_device(const std::string& uuid, const v1::DeviceUse& use) {
    const Labels labels = with({}, "device", uuid);
    add(used, labels, use.used_bytes());
    add(pinned, labels, use.pinned_bytes());
    if (use.has_limit_bytes()) add(limit, labels, use.limit_bytes());
  }

  void add_user(const QuotaTracker::UserUse& use) {
    const Labels labels = with({}, "uid", std::to_string(use.uid));
    add(user_used, labels, use.used_bytes);
    if (use.limit_bytes) add(user_limit, labels, *use.limit_bytes);
  }

  void add_buffer(const MetricsSnapshot::Buffer& counted) {
    const v1::Buffer& buffer = counted.description;
    // On Kubernetes, the scraper has its own label "namespace".
    const Labels labels{{"buffer_namespace", buffer.key().namespace_()},
                        {"buffer", buffer.alias().empty() ? buffer.key().name() : buffer.alias()}};
    if (const v1::Purpose& purpose = buffer.purpose(); buffer.has_purpose()) {
      Labels served = labels;
      served.insert(served.end(), {{"engine", purpose.engine()},
                                   {"engine_version", purpose.engine_version()},
                                   {"group", purpose.group()},
                                   {"drop_in", purpose.drop_in()}});
      add(info, std::move(served), 1);
    }
    add(state, with(labels, "state", state_name(buffer.state())), 1);
    add(bytes, labels, buffer.total_bytes());
    if (counted.lingered) add(lingered, labels, *counted.lingered);
    if (!counted.latencies) return;
    add(latency, labels, *counted.latencies);
    const bool elastic = buffer.spec().moe().elastic();
    if (elastic) add(version, labels, buffer.members_version());
    const std::uint64_t foremost =
        std::ranges::max(buffer.ranks(), {}, &v1::Rank::operation).operation();
    for (const v1::Rank& rank : buffer.ranks()) {
      const Labels of_rank = with(labels, "rank", std::to_string(rank.rank()));
      if (elastic) add(member, of_rank, rank.member());
      if (!rank.member()) continue;
      if (elastic) add(dropped, of_rank, rank.dropped_choices());
      for (int expert = rank.first_expert(); const std::uint64_t count : rank.expert_tokens())
        add(tokens, with(of_rank, "expert", std::to_string(expert++)), count);
      add(operations, of_rank, rank.operation());
      add(input, of_rank, rank.input_bytes());
      add(lag, of_rank, foremost - rank.operation());
      add(late, of_rank, rank.late());
      add(delay, of_rank, static_cast<double>(rank.delay_ns()) / 1e9);
    }
  }
};

class Collector final : public prometheus::Collectable {
 public:
  Collector(const Platform& platform, Registry& registry)
      : platform_(platform), registry_(registry) {}

  [[nodiscard]] std::vector<MetricFamily> Collect() const override {
    Families all;
    for (int index = 0; const v1::DeviceUse& use : registry_.device_uses()) {
      all.add_device(platform_.devices().at(index++).uuid(), use);
    }
    MetricsSnapshot snapshot = registry_.snapshot();
    // Every cause is there from the start, so that its first fault shows as an increase.
    for (std::uint32_t kind = 0; kind <= static_cast<std::uint32_t>(kLastFaultKind); ++kind) {
      add(all.faults, with({}, "cause", name_of(FaultKind{kind})),
          snapshot.faults[FaultKind{kind}]);
    }
    for (const QuotaTracker::UserUse& use : snapshot.users) all.add_user(use);
    for (const MetricsSnapshot::Buffer& buffer : snapshot.buffers) all.add_buffer(buffer);
    return {all.used,   all.pinned,  all.limit,    all.user_used, all.user_limit,
            all.faults, all.state,   all.bytes,    all.latency,   all.operations,
            all.input,  all.lag,     all.late,     all.member,    all.version,
            all.tokens, all.dropped, all.lingered, all.delay,     all.info};
  }

 private:
  const Platform& platform_;
  Registry& registry_;
};

struct Server {
  std::shared_ptr<Collector> collector;
  prometheus::Exposer exposer;

  Server(const std::string& address, std::shared_ptr<Collector> source)
      : collector(std::move(source)),
        exposer(std::vector<std::string>{
            // A connection that says nothing keeps a thread until its time is up.
            "listening_ports", address, "num_threads", "32", "request_timeout_ms", "1000"}) {
    exposer.RegisterCollectable(collector);
  }
};

}  // namespace

std::shared_ptr<void> serve_metrics(const std::string& address, const Platform& platform,
                                    Registry& registry) {
  try {
    auto server =
        std::make_shared<Server>(address, std::make_shared<Collector>(platform, registry));
    spdlog::info("metrics are on port {}", server->exposer.GetListeningPorts().at(0));
    return server;
  } catch (const std::exception&) {
    fail(ErrorCode::kUnavailable,
         "cannot serve metrics on {}; is the port taken, or the host not this one?",
         quote(address));
  }
}

}  // namespace commd::daemon
