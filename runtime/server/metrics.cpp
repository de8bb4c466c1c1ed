#include "runtime/server/metrics.hpp"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>
#include <nlohmann/json.hpp>

namespace spillway::control {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using metric_labels = std::vector<ClientMetric::Label>;

/// A metric, and the key that holds its value in a part of the report.
struct metric_source {
  const char* key;
  const char* name;
  MetricType type;
  const char* help;
  double factor = 1;
};

constexpr MetricType counter = MetricType::Counter;
constexpr MetricType gauge = MetricType::Gauge;
constexpr MetricType histogram = MetricType::Histogram;

constexpr metric_source run_metrics[] = {
    {"cores", "cores", gauge, "Cores that the nodes have together."},
    {"gpus", "gpus", gauge, "GPUs that the nodes have together."},
    {"energy_joules", "gpu_energy_joules_total", counter, "What the GPUs in use have drawn."}};

constexpr metric_source stage_metrics[] = {
    {"completed", "stage_completed_tasks_total", counter, "Input tasks that were completed."},
    {"emitted", "stage_emitted_tasks_total", counter, "Tasks sent on any output."},
    {"failed", "stage_failed_tasks_total", counter, "Input tasks that were skipped."},
    {"retried", "stage_retried_tasks_total", counter, "Input tasks that were tried again."},
    {"dropped", "stage_dropped_tasks_total", counter,
     "Tasks pushed out of a full queue, or whose callers had gone."},
    {"spilled", "stage_spilled_tasks_total", counter,
     "Tasks that ran on another node or kind of device for want of room."},
    {"late", "stage_late_tasks_total", counter, "Tasks completed after the deadline."},
    {"queued", "stage_queued_tasks", gauge, "Tasks that wait for the stage."},
    {"busy_seconds", "stage_busy_seconds_total", counter, "Device time spent in steps."},
    {"loading_seconds", "stage_loading_seconds_total", counter,
     "Time that the stage's instances have taken to start."},
    {"borrowed_seconds", "stage_borrowed_seconds_total", counter,
     "Device time spent beyond the stage's share."},
    {"share", "stage_share_ratio", gauge, "The share that the stage states."},
    {"deadline_ms", "stage_deadline_seconds", gauge, "The stage's deadline.", 0.001},
    {"latency_buckets", "stage_latency_seconds", histogram,
     "From when a task was due at its source to the end of the stage's step."}};

constexpr metric_source device_metrics[] = {
    {"owned_seconds", "device_owned_seconds_total", counter,
     "Time that stages have held the whole device within their shares."},
    {"borrowed_seconds", "device_borrowed_seconds_total", counter,
     "Time that stages have held the whole device beyond their shares."}};

constexpr metric_source model_metrics[] = {
    {"version", "model_version", gauge, "The latest version of the weights in a reply."},
    {"under_way", "model_requests_in_flight", gauge, "Requests accepted and not yet answered."},
    {"deadline_ms", "model_deadline_seconds", gauge, "The model's deadline.", 0.001},
    {"latency_buckets", "model_request_duration_seconds", histogram,
     "From the end of a request to its answer, for those with status 200."}};

constexpr metric_source lag_metrics[] = {
    {"mean", "stage_lag_mean_versions", gauge,
     "How old the tasks were that a leader has taken from its follower, on average."},
    {"max", "stage_lag_max_versions", gauge, "The same for the oldest."}};

constexpr metric_source first_token_metrics[] = {
    {"deadline_ms", "model_first_token_deadline_seconds", gauge,
     "The deadline for a reply's first piece.", 0.001},
    {"late", "model_late_first_tokens_total", counter, "First pieces that missed it."},
    {"latency_buckets", "model_time_to_first_token_seconds", histogram,
     "From the end of a request to the first piece of its reply."}};

constexpr metric_source token_gap_metrics[] = {
    {"deadline_ms", "model_between_tokens_deadline_seconds", gauge,
     "The deadline for a reply's next piece.", 0.001},
    {"late", "model_late_tokens_total", counter, "Later pieces that missed it."},
    {"latency_buckets", "model_time_between_tokens_seconds", histogram,
     "From one piece of a reply to the next."}};

ClientMetric::Histogram histogram_of(const json& buckets) {
  ClientMetric::Histogram made{buckets.at("count"), buckets.at("sum_seconds")};
  for (const json& bucket : buckets.at("up_to")) {
    made.bucket.push_back({bucket.at(1), bucket.at(0)});
  }
  made.bucket.push_back({made.sample_count, std::numeric_limits<double>::infinity()});
  return made;
}

class metric_families {
 public:
  explicit metric_families(std::map<std::string, double>& highest) : highest_(highest) {}

  void add(const metric_source& source, const json& value, const metric_labels& labels) {
    const std::string name = std::string("spillway_") + source.name;
    auto family = std::ranges::find(all_, name, &prometheus::MetricFamily::name);
    if (family == all_.end()) {
      family = all_.insert(family, {name, source.help, source.type});
    }
    ClientMetric& metric = family->metric.emplace_back(ClientMetric{labels});
    if (source.type == histogram) {
      metric.histogram = histogram_of(value);
    } else if (source.type == gauge) {
      metric.gauge.value = source.factor * value.get<double>();
    } else {
      std::string series = name;
      for (const ClientMetric::Label& label : labels) {
        series += '\n' + label.value;
      }
      double& highest = highest_[series];
      metric.counter.value = highest = std::max(highest, value.get<double>());
    }
  }

  void add_all(std::span<const metric_source> sources, const json& part,
               const metric_labels& labels) {
    for (const metric_source& source : sources) {
      if (const auto value = part.find(source.key); value != part.end()) {
        add(source, *value, labels);
      }
    }
  }

  [[nodiscard]] std::string text() const {
    const prometheus::TextSerializer serializer;
    return serializer.Serialize(all_);
  }

 private:
  std::map<std::string, double>& highest_;
  std::vector<prometheus::MetricFamily> all_;
};

const json& part_of_status(const json& status, const char* key) {
  static const json nothing = json::object();
  return status.contains(key) ? status.at(key) : nothing;
}

}  // namespace

std::string metrics_page::text(const json& status) {
  metric_families families(highest_);
  families.add({"", "run_info", gauge, "What is running. Always 1."}, 1,
               {{"pipeline", status.at("pipeline")},
                {"policy", status.at("policy")},
                {"version", SPILLWAY_VERSION}});
  families.add_all(run_metrics, status, {});
  families.add({"", "recoveries_total", counter, "Times that the run went back to a commit."},
               part_of_status(status, "recoveries").size(), {});
  for (const auto& [name, stage] : status.at("stages").items()) {
    families.add_all(stage_metrics, stage, {{"stage", name}});
    families.add_all(lag_metrics, part_of_status(stage, "lag"), {{"stage", name}});
  }
  for (const json& device : part_of_status(status, "devices")) {
    families.add_all(device_metrics, device,
                     {{"node", device.at("node").dump()}, {"device", device.at("name")}});
  }
  for (const auto& [name, model] : part_of_status(status, "models").items()) {
    families.add_all(model_metrics, model, {{"model", name}});
    families.add_all(first_token_metrics, part_of_status(model, "first_token"), {{"model", name}});
    families.add_all(token_gap_metrics, part_of_status(model, "between_tokens"), {{"model", name}});
    for (const auto& [code, count] : model.at("requests").items()) {
      families.add({"", "model_requests_total", counter,
                    "Requests by the status of their answer. 499 means that the caller had gone."},
                   count, {{"model", name}, {"code", code}});
    }
  }
  return families.text();
}

}  // namespace spillway::control
