#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <spillway/pipeline.hpp>
#include <spillway/task.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace spillway {

/// Drives one stage from a test, through the runtime's own queues and calls, on the calling thread
/// and in virtual time:
///
///     spillway::pipeline p;
///     p.add<sessions>("sessions").key("user").with({{"gap", "30min"}});
///     spillway::stage_tester test(p);
///     test.send(spillway::task().set_field("user", "ann"));
///     test.advance(30min);
///     EXPECT_EQ(test.take().size(), 1);
///
/// Steps take no time. Each call returns once the stage has nothing left to do at the present
/// moment, and throws run_error if the stage has failed. The name of an input or a leader may be
/// left out where there is only one.
class stage_tester {
 public:
  /// The stage keeps its options and keys, and runs as one copy on the host. The test stands in for
  /// all the others. `stage` may be left out if there are none. Throws pipeline_error.
  explicit stage_tester(const pipeline& stages, std::string_view stage = {});
  stage_tester(stage_tester&&) noexcept;
  stage_tester& operator=(stage_tester&&) noexcept;
  ~stage_tester();

  /// `from` is spelt as in the stage's `from`. Each input counts its indexes from 0.
  void send(const task& input, std::string_view from = {});
  /// They all wait before the stage looks, so they can share a `batch`. For a stage that gathers,
  /// they are one group.
  void send(const batch& inputs, std::string_view from = {});
  /// The next version of what the stage `follows`.
  void publish(const task& latest, std::string_view leader = {});
  /// Lets time pass. Timers, sleeps and waits for a batch end on the way, each at its own moment.
  void advance(std::chrono::nanoseconds time);
  /// Pauses the stage, as a full queue would, once it has emitted this many more. This is how to
  /// stop a source part of the way.
  void allow(std::size_t tasks);

  /// What the stage has emitted on that output, or the main one, since the last call.
  [[nodiscard]] batch take(std::string_view output = {});

  /// Saves the stage, destroys its instances and restores new ones, as a resumed run does.
  void restart();
  /// Ends the input, and lets time pass until the stage has finished. Returns its entry in the
  /// run's report. `patience` is real time, for completions that other threads hold.
  json finish(std::chrono::nanoseconds patience = std::chrono::seconds(10));

  /// The lines of `context::log`.
  [[nodiscard]] const std::vector<std::string>& log() const;
  /// The run folder, which is removed with the tester.
  [[nodiscard]] const std::filesystem::path& folder() const;

 private:
  class rig;
  std::unique_ptr<rig> rig_;
};

}  // namespace spillway
