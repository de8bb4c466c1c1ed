#include "runtime/simulation/stage_behaviour.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <spillway/error.hpp>
#include <spillway/task.hpp>

#include "runtime/host/whole_file.hpp"
#include "runtime/observation/report.hpp"

namespace spillway {
namespace {

constexpr std::uintmax_t most_report_bytes = 256 << 20;
constexpr int deepest_report = 32;
constexpr double most_profiled_count = 1e12;
constexpr double most_profiled_seconds = 1e9;
constexpr double most_profiled_bytes = 1 << 30;

double amount_in(const json& value, double most = most_profiled_count) {
  const double amount = value;
  if (!(amount >= 0 && amount <= most)) {
    throw std::out_of_range(fmt::format("{} is not from 0 to {}", amount, most));
  }
  return amount;
}

duration mean_of(const json& effort, double count) {
  return duration(std::llround(1e9 * amount_in(effort.at("seconds"), most_profiled_seconds) /
                               std::max(count, 1.0)));
}

stage_behaviour::output read_output(const json& described, double finishes) {
  stage_behaviour::output read;
  std::array<double, 2> last{};
  for (const json& corner : described.at("tasks")) {
    const std::array next{amount_in(corner.at(0)), amount_in(corner.at(1))};
    if (next[0] < last[0] || next[1] < last[1]) {
      throw std::out_of_range("an output's running totals fall");
    }
    read.corners.push_back(last = next);
  }
  const double at_finish = amount_in(described.at("at_finish"));
  read.at_finish = static_cast<std::size_t>(std::ceil(at_finish / std::max(finishes, 1.0)));
  read.bytes = static_cast<std::size_t>(
      std::min(amount_in(described.at("bytes"), 1e19) / std::max(last[1] + at_finish, 1.0),
               most_profiled_bytes));
  return read;
}

std::vector<double> over_their_mean(std::vector<double> times) {
  const double sum = std::accumulate(times.begin(), times.end(), 0.0);
  for (double& time : times) {
    time = sum > 0 ? time * static_cast<double>(times.size()) / sum : 1;
  }
  return times;
}

std::vector<double> read_step_times(const json& profile, double steps) {
  std::vector<double> times;
  if (profile.contains("each_step_ns")) {
    for (const json& time : profile.at("each_step_ns")) {
      times.push_back(amount_in(time, 1e9 * most_profiled_seconds));
    }
    return times;
  }
  // As many as it took steps, where those were few, so that their sum comes out the same.
  const json& percentiles = profile.at("step_ms");
  times.resize(std::min(percentiles.size(), static_cast<std::size_t>(steps)));
  for (std::size_t number = 0; number < times.size(); ++number) {
    times[number] =
        amount_in(percentiles.at((2 * number + 1) * percentiles.size() / (2 * times.size())));
  }
  return times;
}

stage_behaviour read_behaviour(const json& profile) {
  stage_behaviour read;
  const double finishes = amount_in(profile.at("finishes").at("count"));
  double positions = 0;
  for (const auto& [name, output] : profile.at("outputs").items()) {
    const auto& corners = (read.outputs[name] = read_output(output, finishes)).corners;
    positions = std::max(positions, corners.empty() ? 0 : corners.back()[0]);
  }
  const double steps = amount_in(profile.at("steps").at("count"));
  read.positions = static_cast<std::size_t>(positions);
  read.steps = steps / std::max(positions, 1.0);
  read.cost = {.per_task = mean_of(profile.at("steps"), positions),
               .start = mean_of(profile.at("starts"), amount_in(profile.at("starts").at("count")))};
  read.factors = over_their_mean(read_step_times(profile, steps));
  read.factors_are_in_order = profile.contains("each_step_ns");
  read.finish = mean_of(profile.at("finishes"), finishes);
  const double seconds =
      to_seconds(mean_of(profile.at("steps"), 1) + mean_of(profile.at("finishes"), 1));
  read.parallel_part =
      seconds > 0 ? std::min(amount_in(profile.at("parallel_seconds")) / seconds, 1.0) : 0;
  if (seconds > 0 && profile.contains("held_seconds")) {
    read.lingering =
        std::max(amount_in(profile.at("held_seconds"), most_profiled_seconds) / seconds - 1, 0.0);
  }
  if (profile.contains("due")) {
    for (const json& tasks : profile.at("due").at("tasks")) {
      read.due.push_back(amount_in(tasks));
    }
    read.due_stretch =
        scaled(std::chrono::seconds(1),
               amount_in(profile.at("due").at("stretch_seconds"),
                         most_profiled_seconds / static_cast<double>(read.due.size() + 1)));
  }
  return read;
}

json parse_report(const std::filesystem::path& file) {
  std::error_code unreadable;
  const std::uintmax_t size = file_size(file, unreadable);
  const std::optional<std::string> text =
      unreadable || size > most_report_bytes ? std::nullopt : read_whole(file);
  if (!text) {
    throw std::runtime_error(unreadable ? "it cannot be read: " + unreadable.message()
                                        : "it cannot be read, or is over 256 MiB");
  }
  json report = json::parse(*text, [](int depth, json::parse_event_t, const json&) {
    return depth <= deepest_report
               ? true
               : throw std::runtime_error("it is nested too deeply to be a report");
  });
  if (!report.is_object() || !report.contains("stages") ||
      report.value("format", 0) != report_format) {
    throw std::runtime_error(
        fmt::format("it is not a run's report.json of format {}", report_format));
  }
  return report;
}

}  // namespace

std::size_t stage_behaviour::output::emitted_by(std::size_t position) const {
  if (corners.empty() || corners.back()[0] == 0 || position == 0) {
    return 0;
  }
  const auto [length, total] = corners.back();
  const double rounds = std::floor(static_cast<double>(position) / length);
  const double rest = static_cast<double>(position) - rounds * length;
  const auto after =
      std::ranges::upper_bound(corners, rest, {}, [](const auto& corner) { return corner[0]; });
  const std::array<double, 2> before =
      after == corners.begin() ? std::array<double, 2>{} : after[-1];
  const double within = ((*after)[1] - before[1]) * (rest - before[0]) / ((*after)[0] - before[0]);
  return static_cast<std::size_t>(rounds * total + before[1] + std::round(within));
}

run_profile read_profile(const std::filesystem::path& report) {
  std::error_code unreadable;
  run_profile profile{is_directory(report, unreadable) ? report / "report.json" : report};
  std::string stage;
  try {
    const json parsed = parse_report(profile.file);
    for (const auto& [name, figures] : parsed.at("stages").items()) {
      stage = fmt::format("stage \"{}\": ", name);
      if (!figures.contains("profile")) {
        throw std::runtime_error("it has no profile. Use the report of a run that has ended.");
      }
      profile.stages[name] = read_behaviour(figures.at("profile"));
    }
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    const std::size_t tag = cause.starts_with("[json.") ? cause.find("] ") + 2 : 0;
    throw pipeline_error(fmt::format("{}: {}{}", profile.file.string(), stage, cause.substr(tag)));
  }
  return profile;
}

}  // namespace spillway
