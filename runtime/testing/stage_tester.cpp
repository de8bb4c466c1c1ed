#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <spillway/error.hpp>
#include <spillway/stage_tester.hpp>
#include <system_error>

#include "runtime/observation/report.hpp"
#include "runtime/testing/test_node.hpp"

namespace spillway {
namespace {
namespace fs = std::filesystem;

constexpr std::size_t most_wakes_to_finish = 5'000'000;

class temporary_folder {
 public:
  temporary_folder() {
    std::string name = fs::temp_directory_path() / "spillway-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot make " + name);
    }
    path = name;
  }
  temporary_folder(const temporary_folder&) = delete;
  temporary_folder& operator=(const temporary_folder&) = delete;
  ~temporary_folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

/// `what` is "input" or "leader".
const std::string& choose(const std::vector<std::string>& names, std::string_view wanted,
                          std::string_view what) {
  const auto found =
      wanted.empty() && names.size() == 1 ? names.begin() : std::ranges::find(names, wanted);
  if (found == names.end()) {
    throw std::invalid_argument(names.empty() ? fmt::format("the stage has no {}", what)
                                              : fmt::format(R"(name the {}, which is "{}")", what,
                                                            fmt::join(names, R"(" or ")")));
  }
  return *found;
}

}  // namespace

class stage_tester::rig {
 public:
  rig(const pipeline& whole, std::string_view stage) : stages(whole, stage) {
    around.folder = folder.path;
    begin({});
  }

  void begin(restore_point restored) {
    node.emplace(stages, around, std::move(restored));
    node->start();
  }

  void hand(const std::string& spelt, const batch& tasks) {
    const auto [source, output] = split_output(spelt);
    const auto found = stages.feeds.find(source);
    if (found == stages.feeds.end() || found->second.has_ended) {
      throw std::logic_error(fmt::format(
          R"(nothing can come from "{}": it is the stage itself, or its input has ended)", spelt));
    }
    for (const task& each : tasks) {
      found->second.waiting.emplace_back(output, each);
    }
    found->second.wake();
    node->settle();
  }

  [[nodiscard]] const planned_stage& tested() const { return stages.planned.stages[stages.tested]; }

  temporary_folder folder;
  test_plan stages;
  test_surroundings around;
  run_history history;
  std::optional<test_node> node;
};

stage_tester::stage_tester(const pipeline& stages, std::string_view stage)
    : rig_(std::make_unique<rig>(stages, stage)) {}
stage_tester::stage_tester(stage_tester&&) noexcept = default;
stage_tester& stage_tester::operator=(stage_tester&&) noexcept = default;
stage_tester::~stage_tester() = default;

void stage_tester::send(const task& input, std::string_view from) { send(batch{input}, from); }

void stage_tester::send(const batch& inputs, std::string_view from) {
  rig_->hand(choose(rig_->stages.inputs, from, "input"), inputs);
}

void stage_tester::publish(const task& latest, std::string_view leader) {
  rig_->hand(choose(rig_->stages.leaders, leader, "leader"), {latest});
}

void stage_tester::advance(std::chrono::nanoseconds time) {
  if (time < duration::zero()) {
    throw std::invalid_argument("time cannot go backwards");
  }
  run_time& now = rig_->around.now;
  const run_time until = now + std::min(time, never / 2 - now);
  rig_->node->settle();
  while (now < until) {
    now = std::min(until, rig_->node->next_wake());
    rig_->node->settle();
  }
}

void stage_tester::allow(std::size_t tasks) {
  const std::size_t emitted = rig_->stages.emitted;
  rig_->around.allowed = emitted + std::min(tasks, ~emitted);
  rig_->node->settle();
}

batch stage_tester::take(std::string_view output) {
  const auto found = rig_->stages.outputs.find(output);
  if (found == rig_->stages.outputs.end()) {
    throw std::invalid_argument(
        fmt::format(R"(stage "{}" has no output "{}")", rig_->tested().name, output));
  }
  rig_->node->settle();
  return std::exchange(found->second, {});
}

void stage_tester::restart() {
  const planned_stage& stage = rig_->tested();
  if (stage.has_unsaved_state()) {
    throw std::logic_error(fmt::format(
        R"(stage "{}" seems to keep state, but has no `save`, so a resumed run would start over)",
        stage.name));
  }
  std::optional<restore_point> saved = rig_->node->commit_and_end();
  if (!saved) {
    throw std::logic_error(fmt::format(
        R"(stage "{}" cannot be saved while it is in the middle of a task, or one waits for it)",
        stage.name));
  }
  add_generation(rig_->history, rig_->stages.planned, {rig_->node->progress()}, 1);
  rig_->begin(*std::move(saved));
}

json stage_tester::finish(std::chrono::nanoseconds patience) {
  for (auto& [name, input] : rig_->stages.feeds) {
    input.has_ended = true;
    input.wake();
  }
  test_node& node = *rig_->node;
  allow(std::numeric_limits<std::size_t>::max());
  const auto give_up = std::chrono::steady_clock::now() + patience;
  for (std::size_t wakes = 0; !node.has_finished(); ++wakes) {
    // A generator that waits for its waker names a time that is never meant to come.
    const run_time next = node.next_wake();
    if (next < never / 2 && wakes < most_wakes_to_finish) {
      rig_->around.now = next;
    } else if (next < never / 2 || !node.await_notice(give_up)) {
      throw run_error(fmt::format(R"(stage "{}" has not finished: {})", rig_->tested().name,
                                  fmt::join(node.progress().waits, ", and ")));
    }
    node.settle();
  }
  return make_report(rig_->stages.planned, {node.progress()}, 1, run_status::done, {},
                     rig_->history)["stages"][rig_->tested().name];
}

const std::vector<std::string>& stage_tester::log() const { return rig_->around.log; }

const fs::path& stage_tester::folder() const { return rig_->folder.path; }

}  // namespace spillway
