#include "runtime/server/model_figures.hpp"

#include <nlohmann/json.hpp>

#include "runtime/observation/report_details.hpp"

namespace spillway::control {
namespace {

json describe_times(const latency_histogram& times, std::optional<duration> deadline) {
  json figures{{"latency_ms",
                {{"p50", 1000 * to_seconds(times.quantile(0.5))},
                 {"p99", 1000 * to_seconds(times.quantile(0.99))}}},
               {"latency_buckets", describe_buckets(times)}};
  if (deadline) {
    figures["deadline_ms"] = 1000 * to_seconds(*deadline);
    figures["late"] = times.count() - times.count_up_to(*deadline);
  }
  return figures;
}

}  // namespace

void model_figures::add_gap(duration gap) {
  constexpr int memory = 32;
  gaps_.record(gap);
  recent_gap_ += (gap - recent_gap_) / memory;
}

bool model_figures::are_gaps_at_limit() const {
  constexpr double aimed_for = 0.8;
  return model_.gap_deadline && recent_gap_ > scaled(*model_.gap_deadline, aimed_for);
}

json model_figures::describe() const {
  const bool streams = model_.speaks_openai || first_pieces_.count() > 0;
  json figures = describe_times(replies_, streams ? std::nullopt : model_.deadline);
  if (streams) {
    figures["first_token"] = describe_times(first_pieces_, model_.deadline);
    figures["between_tokens"] = describe_times(gaps_, model_.gap_deadline);
  }
  figures["requests"] = json::object();
  for (const auto& [status, count] : statuses_) {
    figures["requests"][std::to_string(status)] = count;
  }
  return figures;
}

}  // namespace spillway::control
