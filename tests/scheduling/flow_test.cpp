#include <gmock/gmock.h>

#include <set>

#include "tests/scheduling/model_stages.hpp"

namespace spillway::test {
namespace {
using namespace std::chrono_literals;
using testing::HasSubstr;

TEST(backpressure, suspends_a_generator_partway_and_bounds_the_tasks_alive) {
  for (const cluster_shape& shape : {cluster_shape{{2}}, cluster_shape{{1, 1, 1}}}) {
    std::size_t alive = 0;
    std::size_t most_alive = 0;
    pipeline stages;
    auto many = stages.add("many", [&](const task&) -> generator {
      for (int part = 0; part < 2000; ++part) {
        most_alive = std::max(most_alive, ++alive);
        const tensor load(dtype::uint8, {10'000});
        co_yield task().set_tensor("part", load);
      }
    });
    many.from(stages.add<feed>("input", feed{.count = 3}));
    stages
        .add("slow",
             [&](const task&) {
               spend(5ms);
               --alive;
             })
        .from(many)
        .queue_bytes(640'000);
    virtual_cluster cluster(make_plan(stages, shape), 0);
    cluster.run();
    EXPECT_EQ(cluster.report()["stages"]["slow"]["completed"], 6000);
    EXPECT_GT(most_alive, 50);
    EXPECT_LT(most_alive, 70 * shape.cores.size());
  }
}

TEST(batches, take_what_is_waiting_and_never_wait_to_fill) {
  std::vector<std::size_t> sizes;
  pipeline stages;
  stages
      .add("batched",
           [&](const batch& inputs, context& ctx) {
             spend(inputs.front().index() == 0 ? 500ms : 10ms);
             sizes.push_back(inputs.size());
             for (const task& input : inputs) {
               ctx.emit(input);
             }
           })
      .from(stages.add<feed>("input", feed{.count = 103}))
      .batch(10);
  std::vector<std::uint64_t> arrived;
  stages
      .add("sink",
           [&](const task& result) {
             EXPECT_EQ(result.id(), "input." + std::to_string(result.index()) + ".batched.0");
             arrived.push_back(result.index());
           })
      .from("batched");
  virtual_cluster cluster(make_plan(stages, {{2}}), 0);
  cluster.run();
  EXPECT_EQ(std::ranges::max(sizes), 10);
  EXPECT_EQ(std::set(arrived.begin(), arrived.end()).size(), 103);
  EXPECT_EQ(arrived.size(), 103);
  EXPECT_NE(arrived.front(), 0) << "the slow batch held up the others";
  EXPECT_LT(cluster.report()["seconds"], 0.51);
}

TEST(followers, stamp_the_version_that_they_used_and_get_the_newest_on_every_node) {
  std::map<int, std::uint64_t> newest;
  pipeline stages;
  const auto leader = add_fed(stages, "leader", 1ms, {.count = 5, .gap = 100ms, .first = 50ms});
  auto follower = stages.add("follower", [&](task input, context& ctx) {
    spend(4ms);
    newest[ctx.node()] = ctx.version();
    return input.set_field("weights", ctx.latest().index());
  });
  follower.from(stages.add<feed>("requests", feed{.count = 600})).follows(leader);
  stages
      .add("sink",
           [](const task& result) {
             EXPECT_EQ(result.field("versions")["leader"], result.field("weights").get<int>() + 1);
           })
      .from(follower);
  virtual_cluster cluster(make_plan(stages, {{1, 1, 1}}), 0);
  cluster.run();
  EXPECT_EQ(cluster.report()["stages"]["sink"]["completed"], 600);
  EXPECT_EQ(newest, (std::map<int, std::uint64_t>{{0, 5}, {1, 5}, {2, 5}}));
}

TEST(replicas, see_one_version_in_a_round_and_only_the_first_is_followed) {
  struct recorder {
    std::map<int, std::vector<std::uint64_t>>* versions;
    void step(const batch& /*inputs*/, context& ctx) const {
      spend(1ms * (1 + ctx.node()));
      (*versions)[ctx.node()].push_back(ctx.version());
      EXPECT_EQ(ctx.latest().index() + 1, ctx.version());
      ctx.emit(task().set_field("node", ctx.node()));
    }
    static task save() { return {}; }
    static void restore(const task& /*state*/) {}
  };
  std::map<int, std::vector<std::uint64_t>> versions;
  pipeline stages;
  auto model = stages.add<recorder>("model", recorder{&versions}).replicas(3);
  model.from(stages.add<feed>("input", feed{.count = 100}))
      .follows(add_fed(stages, "leader", 1ms, {.count = 30, .gap = 7ms}));
  stages
      .add("follower", [](const task&, context& ctx) { EXPECT_EQ(ctx.latest().field("node"), 0); })
      .from(stages.add<feed>("requests", feed{.count = 50, .gap = 3ms}))
      .follows(model);
  virtual_cluster cluster(make_plan(stages, {{1, 1, 1}}), 0);
  cluster.run();
  ASSERT_EQ(cluster.verdict().status(), run_status::done) << cluster.verdict().error();
  ASSERT_EQ(versions[0].size(), 34);
  EXPECT_GT(versions[0].back(), versions[0].front() + 5);
  EXPECT_EQ(versions[1], versions[0]);
  EXPECT_EQ(versions[2], versions[0]);
}

TEST(followers, fail_the_run_if_their_leader_ends_with_nothing) {
  pipeline stages;
  add_fed(stages, "infer", 1ms).follows(add_fed(stages, "train", 1ms, {.count = 0}));
  virtual_cluster cluster(make_plan(stages, {{1}}), 0);
  cluster.run();
  EXPECT_EQ(cluster.verdict().error(),
            R"(stage "infer" follows "train", which ended without emitting anything)");
}

TEST(stalls, are_reported_with_who_waits_for_what) {
  pipeline stages;
  auto rollout = add_fed(stages, "rollout", 1ms, {.count = 100});
  rollout.follows(stages.add<work>("learner", work{1ms}).from(rollout)).queue(2);
  for (const cluster_shape& shape : {cluster_shape{{2}}, cluster_shape{{1, 1}}}) {
    virtual_cluster cluster(make_plan(stages, shape), 0);
    cluster.run(10s);
    EXPECT_THAT(cluster.verdict().error(),
                HasSubstr(R"("rollout" waits for a first version of "learner")"));
  }
}

TEST(stalls, are_not_a_source_that_sleeps) {
  pipeline stages;
  add_fed(stages, "work", 1ms, {.count = 1, .first = 10min});
  virtual_cluster cluster(make_plan(stages, {{1, 1}}), 0);
  cluster.run(5min);
  EXPECT_EQ(cluster.verdict().status(), run_status::running);
  EXPECT_FALSE(cluster.node(0).is_under_review()) << "an idle node should not consult its policy";
}

}  // namespace
}  // namespace spillway::test
