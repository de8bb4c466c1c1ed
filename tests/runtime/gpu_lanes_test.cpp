#include <gmock/gmock.h>

#include <cstring>
#include <mutex>
#include <set>
#include <spillway/spillway.hpp>

#include "tests/support/command.hpp"
#include "tests/support/stand_in_gpus.hpp"

// Whole pipelines on the CUDA back end, over the stand-in, which aborts if a rule is broken.
namespace spillway {
namespace {
using testing::HasSubstr;

class gpu_lanes : public testing::Test {
 protected:
  void SetUp() override {
    if (!test::stand_in_gpus::available()) {
      GTEST_SKIP() << "built without CUDA";
    }
  }
  test::command_result run_file(std::string_view stages, std::vector<std::string> flags = {}) {
    flags.insert(flags.begin(), {"run", folder.write("pipeline.toml", stages), "--out", "run"});
    return test::run_spillway(flags, folder.path());
  }
  json report() { return test::read_json(folder.path() / "run/report.json"); }

  test::scratch_folder folder;
};

struct sightings {
  std::mutex mutex;
  std::set<int> sm_counts;
};

struct watcher {
  static inline const stage_traits traits{.devices = {"gpu"}};
  sightings* seen;

  void step(const task& /*input*/, context& ctx) const {
    EXPECT_TRUE(ctx.on_gpu());
    EXPECT_NE(ctx.stream(), nullptr);
    EXPECT_THAT(ctx.gpus(), testing::ElementsAre(testing::FieldsAre(0, ctx.stream())));
    const std::scoped_lock lock(seen->mutex);
    seen->sm_counts.insert(ctx.sm_count());
  }
};

std::set<int> sm_counts_under(const std::string& policy, const test::scratch_folder& folder) {
  sightings seen;
  pipeline stages;
  stages.policy(policy);
  stages.add<watcher>("watch", &seen)
      .from(stages.add("input", "arrivals").with({{"count", 20}, {"rate", 200}}))
      .share(0.25);
  run(stages, {.out = folder.path() / policy});
  return seen.sm_counts;
}

TEST_F(gpu_lanes, a_lone_stage_gets_the_whole_card_and_a_silo_its_part) {
  const test::stand_in_gpus gpus;
  EXPECT_EQ(*sm_counts_under("cascade", folder).rbegin(), 132);
  EXPECT_THAT(sm_counts_under("silo", folder),
              testing::ElementsAre(testing::AllOf(testing::Ge(32), testing::Le(36))));
}

constexpr std::string_view two_stages = R"([stages]
input = { uses = "arrivals", with = { count = 60, bytes = 100 } }
train = { uses = "burn", from = "input", share = 0.5, with = { ms = 3 } }
infer = { uses = "burn", from = "train", share = 0.5, deadline = "50ms", with = { ms = 1 } }
save = { uses = "jsonl", from = "infer", with = { path = "out.jsonl" } }
)";

TEST_F(gpu_lanes, an_unchanged_pipeline_runs_on_every_kind_of_gpu_and_reports_its_energy) {
  for (const char* devices : {"whole", "no_green", "sms=60 mig; vgpu"}) {
    SCOPED_TRACE(devices);
    const test::stand_in_gpus gpus(devices);
    std::filesystem::remove_all(folder.path() / "run");
    const test::command_result result = run_file(two_stages);
    ASSERT_EQ(result.status, 0) << result;
    EXPECT_EQ(test::read_json_lines(folder.path() / "run/out.jsonl").size(), 60);
    EXPECT_EQ(report()["stages"]["train"]["device"], "gpu");
    // A part of a card has no meter of its own.
    EXPECT_EQ(report().contains("energy_joules"), std::strchr(devices, ';') == nullptr);
  }
}

TEST_F(gpu_lanes, each_node_gets_gpus_of_its_own_and_one_with_none_takes_no_gpu_step) {
  const test::stand_in_gpus gpus("whole; whole");
  const test::command_result result = run_file(two_stages, {"--nodes", "3"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_EQ(report()["gpus"], 2);
  EXPECT_GT(report()["nodes"][1]["completed"], 0);
  EXPECT_EQ(report()["nodes"][2]["completed"], 0);
}

/// Leaves a long kernel on the last of its GPUs, and nothing on its own.
struct lopsided {
  static inline const stage_traits traits{.devices = {"gpu"}};
  static constexpr std::chrono::milliseconds kernel_time{20};
  bool frees_a_tensor;

  task step(task input, context& ctx) const {
    const std::vector<held_gpu> held = ctx.gpus();
    EXPECT_THAT(held, testing::ElementsAre(testing::FieldsAre(1, ctx.stream()),
                                           testing::FieldsAre(2, testing::Ne(ctx.stream()))));
    tensor scratch = frees_a_tensor ? ctx.allocate(dtype::uint8, {16}) : tensor();
    const std::chrono::nanoseconds ends = ctx.elapsed() + kernel_time;
    test::stand_in_gpus::occupy(held.back().stream, kernel_time);
    if (frees_a_tensor) {
      scratch = tensor();
      EXPECT_GE(ctx.elapsed(), ends) << "it was freed under a kernel that may be using it";
    }
    return input.set_field("ends", ends.count());
  }
};

TEST_F(gpu_lanes, a_step_over_the_linked_gpus_sees_both_and_ends_when_both_have) {
  const test::stand_in_gpus gpus("whole; nvlink; nvlink");
  for (const bool frees_a_tensor : {false, true}) {
    pipeline stages;
    const auto wide = stages.add<lopsided>("wide", frees_a_tensor)
                          .from(stages.add("input", "arrivals").with({{"count", 3}}))
                          .width(2);
    stages
        .add("after",
             [](const task& input, context& ctx) {
               EXPECT_GE(ctx.elapsed().count(), input.field("ends").get<std::int64_t>());
               EXPECT_THAT(ctx.gpus(), testing::IsEmpty());
             })
        .from(wide);
    const json done = run(stages, {.out = folder.path() / std::to_string(int{frees_a_tensor})});
    EXPECT_EQ(done["stages"]["after"]["completed"], 3);
    EXPECT_GE(done["stages"]["wide"]["busy_seconds"], 3 * 2 * 0.020);
  }
}

TEST_F(gpu_lanes, stages_of_several_widths_share_the_gpus_and_burn_on_all_that_they_hold) {
  const test::stand_in_gpus gpus("whole; no_green; sms=60 mig; whole");
  const test::command_result result = run_file(
      std::string(two_stages) + R"(narrow = { uses = "burn", from = "input", with = { ms = 1 } })",
      {"--set", "stages.train.width=2", "--set", "stages.infer.width=3", "--set",
       "stages.infer.share=0.25"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_EQ(test::read_json_lines(folder.path() / "run/out.jsonl").size(), 60);
  EXPECT_EQ(report()["stages"]["narrow"]["completed"], 60);
  EXPECT_GE(report()["stages"]["train"]["busy_seconds"], 60 * 0.003);

  pipeline stages;
  stages.add("wide", "burn")
      .from(stages.add("input", "arrivals").with({{"count", 2}}))
      .with({{"ms", 20}})
      .width(4);
  run(stages, {.out = folder.path() / "alone"});
  EXPECT_EQ(test::stand_in_gpus::tally("SM ns"), 2 * 5'000'000L * (3 * 132 + 60));
}

TEST_F(gpu_lanes, a_kernel_that_faults_ends_the_run_and_is_named) {
  test::stand_in_gpus gpus;
  constexpr int illegal_address = 700;
  gpus.fail("kernel", illegal_address, 40);
  const test::command_result result = run_file(two_stages);
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(report().value("error", ""), HasSubstr("llegal"));
}

}  // namespace
}  // namespace spillway
