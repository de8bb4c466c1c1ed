// Keys, order, timers, waiting, batches, dropping and failing steps, each in virtual time.
#include <gmock/gmock.h>

#include <numeric>

#include "tests/scheduling/model_stages.hpp"
#include "tests/scheduling/virtual_journal.hpp"

namespace spillway::test {
namespace {
using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

const std::vector<cluster_shape>& shapes() {
  static const std::vector<cluster_shape> all{{{2}}, {{1, 1, 1}}};
  return all;
}

json run_to_end(const pipeline& stages, const cluster_shape& shape = {{2}}) {
  virtual_cluster cluster(make_plan(stages, shape), 0, restore_point());
  cluster.run();
  return cluster.report();
}

/// A source whose tasks have the field "user".
stage_ref add_events(pipeline& stages, std::size_t count, duration gap,
                     const std::function<json(std::uint64_t)>& user_of) {
  return stages
      .add("events",
           [user_of](task event) { return event.set_field("user", user_of(event.index())); })
      .from(stages.add<feed>("input", feed{count, gap}))
      .nodes({0})
      .instances(1);
}

/// Counts its key's tasks, and ends after a second without one.
struct session {
  std::map<std::string, std::vector<int>>* lengths;
  duration hot_cost{};
  int events = 0;

  void step(const task& /*event*/, context& ctx) {
    spend(ctx.key() == "hot" ? hot_cost : 100us);
    ++events;
    ctx.set_timer(1s);
  }
  static void on_timer(context& ctx) { ctx.retire(); }
  void finish(context& ctx) const { (*lengths)[ctx.key().dump()].push_back(events); }
  [[nodiscard]] task save() const { return task().set_field("events", events); }
  void restore(const task& state) { events = state.field("events"); }
};

TEST(keys, retire_on_a_timer_and_start_afresh) {
  for (const cluster_shape& shape : shapes()) {
    std::map<std::string, std::vector<int>> lengths;
    pipeline stages;
    const auto user_of = [](std::uint64_t index) {
      return index % 20 < 3 ? json("ann") : index % 2 == 0 ? json(7) : json(7.0);
    };
    stages.add<session>("sessions", session{&lengths})
        .from(add_events(stages, 42, 100ms, user_of))
        .key("user");
    ASSERT_EQ(run_to_end(stages, shape)["status"], "done");
    EXPECT_THAT(lengths[R"("ann")"], ElementsAre(3, 3, 2));
    EXPECT_THAT(lengths["7"], ElementsAre(34));
    EXPECT_EQ(lengths.size(), 2);
  }
}

TEST(keys, that_are_hot_block_no_other) {
  std::map<std::string, std::vector<int>> lengths;
  pipeline stages;
  const auto user_of = [](std::uint64_t index) {
    return index % 10 == 0 ? json("hot") : json(index);
  };
  stages.add<session>("sessions", session{&lengths, 100ms})
      .from(add_events(stages, 2000, 1ms, user_of))
      .key("user")
      .deadline(150ms);
  virtual_journal journal;
  const auto cluster = journal.start(make_plan(stages, {{3}}), 0);
  cluster->run(10s);
  EXPECT_GT(journal.point().stages.front().position, 500) << "its backlog held up every commit";
  cluster->run();
  const json report = cluster->report();
  EXPECT_EQ(lengths.size(), 1801);
  EXPECT_EQ(report["stages"]["sessions"]["late"], 199) << "only the hot key's own tasks are late";
}

TEST(keys, are_spread_over_the_nodes_and_stay_there) {
  std::map<int, std::set<int>> nodes_by_key;
  std::map<int, int> tasks_by_node;
  pipeline stages;
  stages
      .add("keyed",
           [&](const task&, context& ctx) {
             nodes_by_key[ctx.key()].insert(ctx.node());
             ++tasks_by_node[ctx.node()];
           })
      .from(add_events(stages, 3000, {}, [](std::uint64_t index) { return index % 300; }))
      .key("user");
  run_to_end(stages, {{1, 1, 1}});
  EXPECT_THAT(nodes_by_key, testing::Each(testing::Pair(testing::_, testing::SizeIs(1))));
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_GT(tasks_by_node[rank], 700);
  }
}

TEST(keys, that_are_missing_fail_or_skip_the_task) {
  pipeline stages;
  auto keyed = stages.add<work>("keyed", work{}).key("usr");
  keyed.from(add_events(stages, 5, {}, [](std::uint64_t index) { return index; }));
  EXPECT_EQ(run_to_end(stages)["error"],
            R"(stage "keyed" failed on task input.0.events.0: it has no key: the task has no )"
            R"(field "usr", only "user")");
  keyed.on_failure("skip");
  EXPECT_EQ(run_to_end(stages)["stages"]["keyed"]["failed"], 5);
}

TEST(order, holds_the_source_back_behind_a_straggler) {
  for (const cluster_shape& shape : shapes()) {
    std::size_t done = 0;
    std::size_t next = 0;
    std::size_t furthest_ahead = 0;
    pipeline stages;
    auto uneven = stages.add("uneven", [&](const task& input) {
      spend(input.index() % 1000 == 5 ? 3s : 1ms);
      furthest_ahead = std::max(furthest_ahead, ++done - next);
      return input;
    });
    uneven.from(stages.add<feed>("input", feed{.count = 3000}));
    stages.add("sink", [&](const task& result) { EXPECT_EQ(result.index(), next++); })
        .from(uneven)
        .ordered()
        .queue(20);
    run_to_end(stages, shape);
    EXPECT_EQ(next, 3000);
    EXPECT_GE(furthest_ahead, 20);
    EXPECT_LT(furthest_ahead, 40 * shape.cores.size());
  }
}

TEST(order, streams_through_a_large_fan_out_in_bounded_memory) {
  for (const cluster_shape& shape : shapes()) {
    int alive = 0;
    int most_alive = 0;
    std::vector<int> frames;
    pipeline stages;
    auto decode = stages.add("decode", [&](const task& video) -> generator {
      for (int frame = 0; frame < 1000; ++frame) {
        spend(200us);
        most_alive = std::max(most_alive, ++alive);
        co_yield task().set_field("frame", 1000 * video.index() + frame);
      }
    });
    auto detect = stages.add("detect", [](const task& frame) {
      spend(frame.field("frame") == 100 ? 2s : 1ms);
      return frame;
    });
    detect.from(decode.from(stages.add<feed>("videos", feed{.count = 4}))).queue(8);
    stages
        .add("sink",
             [&](const task& frame) {
               --alive;
               frames.push_back(frame.field("frame"));
             })
        .from(detect)
        .ordered()
        .queue(32);
    run_to_end(stages, shape);
    EXPECT_EQ(frames.size(), 4000);
    EXPECT_TRUE(std::ranges::is_sorted(frames));
    EXPECT_LT(most_alive, 150);
  }
}

TEST(timers, fire_in_order_and_can_be_replaced_or_cancelled) {
  struct clock {
    std::vector<std::string>* rung;
    static void start(context& ctx) {
      ctx.set_timer(30ms, "cancelled");
      ctx.set_timer(10ms, "moved");
      ctx.set_timer(50ms, "moved");
      ctx.set_timer(40ms, "plain");
      ctx.set_timer(1h, "too late");
      ctx.cancel_timer("cancelled");
    }
    static void step(const task& /*input*/) {}
    [[nodiscard]] task on_timer(std::string_view name, context& ctx) const {
      rung->push_back(std::string(name) + " at " + std::to_string(ctx.elapsed() / 1ms));
      return {};
    }
  };
  std::vector<std::string> rung;
  pipeline stages;
  stages.add<clock>("clock", clock{&rung}).from(stages.add<feed>("input", feed{2, 1s}));
  const json report = run_to_end(stages);
  EXPECT_THAT(rung, ElementsAre("plain at 40", "moved at 50"));
  EXPECT_EQ(report["stages"]["clock"]["emitted"], 2);
  EXPECT_LT(report["seconds"], 1.1);
}

TEST(deferred_steps, wait_side_by_side_and_hold_no_lane) {
  int out = 0;
  int most_out = 0;
  pipeline stages;
  auto call = stages.add("call", [&](const task& input, context& ctx) {
    most_out = std::max(most_out, ++out);
    later(100ms, [&out, input, rest = ctx.defer()] {
      --out;
      rest.complete(input);
    });
  });
  call.from(stages.add<feed>("input", feed{.count = 1000})).concurrency(200).instances(1);
  stages.add<work>("sink", work{}).from(call);
  const json report = run_to_end(stages, {{1}});
  EXPECT_EQ(most_out, 200);
  EXPECT_EQ(report["stages"]["sink"]["completed"], 1000);
  EXPECT_LT(report["seconds"], 0.55);
  EXPECT_LT(report["stages"]["call"]["busy_seconds"], 0.01);
}

TEST(deferred_steps, that_are_dropped_or_fail_are_tried_again_and_then_an_error) {
  for (const bool drops : {true, false}) {
    int tries = 0;
    pipeline stages;
    stages
        .add("call",
             [&](const task&, context& ctx) {
               ++tries;
               later(1ms, [drops, rest = ctx.defer()] { drops ? void() : rest.fail("503"); });
             })
        .from(stages.add<feed>("input", feed{.count = 1}));
    EXPECT_THAT(run_to_end(stages)["error"].get<std::string>(),
                HasSubstr(drops ? "on task input.0: it deferred the step, and let the completion go"
                                : "on task input.0: 503"));
    EXPECT_EQ(tries, 3);
  }
}

TEST(wakers, end_a_wait_early) {
  pipeline stages;
  auto source = stages.add("source", [](context& ctx) -> generator {
    later(70ms, ctx.waker());
    co_yield wait_until{1h};
    co_yield task();
  });
  run_time arrived{};
  stages.add("sink", [&](const task&, context& ctx) { arrived = ctx.elapsed(); }).from(source);
  run_to_end(stages);
  EXPECT_EQ(arrived / 1ms, 70);
}

std::vector<std::size_t> batch_sizes(feed input, const std::function<void(stage_ref)>& configure,
                                     std::size_t fitting = 100) {
  std::vector<std::size_t> sizes;
  pipeline stages;
  auto batched = stages.add("batched", [&](const batch& inputs) {
    if (inputs.size() > fitting) {
      throw out_of_memory("too many");
    }
    spend(1ms);
    sizes.push_back(inputs.size());
  });
  configure(batched.from(stages.add<feed>("input", input)).instances(1));
  const json report = run_to_end(stages);
  EXPECT_EQ(report["stages"]["batched"].value("late", 0), 0);
  return report["status"] == "done" ? sizes : std::vector<std::size_t>();
}

TEST(least_batches, go_short_only_after_their_wait_for_a_deadline_or_at_the_end) {
  const feed slow{10, 100ms};
  EXPECT_THAT(batch_sizes(slow, [](stage_ref stage) { stage.batch(4, 8); }), ElementsAre(4, 4, 2));
  EXPECT_THAT(batch_sizes(slow, [](stage_ref stage) { stage.batch(4, 8, 150ms); }),
              ElementsAre(2, 2, 2, 2, 2));
  EXPECT_THAT(batch_sizes(slow, [](stage_ref stage) { stage.batch(8, 8).deadline(450ms); }),
              ElementsAre(3, 5, 2));
  EXPECT_THAT(batch_sizes(slow, [](stage_ref stage) { stage.batch(4, 4).queue_bytes(1); }),
              ElementsAre(4, 4, 2));
}

TEST(least_batches, are_never_halved_below_their_least) {
  const auto configure = [](stage_ref stage) { stage.batch(4, 7); };
  std::vector<std::size_t> sizes = batch_sizes({.count = 200}, configure, 5);
  EXPECT_EQ(std::reduce(sizes.begin(), sizes.end()), 200);
  sizes.pop_back();
  EXPECT_GE(std::ranges::min(sizes), 4);
  EXPECT_THAT(batch_sizes({.count = 200}, configure, 3), testing::IsEmpty());
}

TEST(slow_starts, are_copied_only_where_that_pays) {
  const auto copies_for = [](std::size_t tasks) {
    pipeline stages;
    stages.add<work>("model", work{10ms, 2s}).from(stages.add<feed>("input", feed{tasks}));
    virtual_cluster cluster(make_plan(stages, {{4}}), 0);
    cluster.run();
    return cluster.node(0).flow.instances(cluster.id("model"), host_device_id).size();
  };
  EXPECT_EQ(copies_for(100), 1);
  EXPECT_EQ(copies_for(3000), 4);
}

TEST(dropping_queues, keep_latency_flat_and_count_what_they_drop) {
  for (const cluster_shape& shape : shapes()) {
    for (const bool keyed : {false, true}) {
      pipeline stages;
      auto slow = stages.add<work>("slow", work{9ms});
      slow.from(add_events(stages, 10'000, 1ms, [](std::uint64_t index) { return index % 50; }))
          .queue(4)
          .when_full("drop_oldest");
      if (keyed) {
        slow.key("user");
      }
      std::uint64_t newest = 0;
      stages.add("sink", [&](const task& result) { newest = result.index(); }).from(slow).ordered();
      virtual_cluster cluster(make_plan(stages, shape), 0, restore_point());
      cluster.run();
      std::uint64_t dropped = 0;
      const coordinator judge = cluster.verdict();
      for (const node_progress& node : judge.progress()) {
        dropped += node.stages[cluster.id("slow")].dropped;
      }
      const json report = cluster.report()["stages"];
      EXPECT_EQ(report["sink"]["completed"].get<std::uint64_t>() + dropped, 10'000);
      EXPECT_GT(report["sink"]["completed"], 1800);
      EXPECT_LT(report["sink"]["latency_ms"]["p99"], 100);
      EXPECT_EQ(newest, 9999);
    }
  }
}

TEST(failing_steps, blame_only_the_guilty_task_of_a_batch) {
  int lone_tries = 0;
  pipeline stages;
  auto picky = stages.add("picky", [&](const batch& inputs, context& ctx) {
    for (const task& input : inputs) {
      ctx.emit(input);
      if (input.index() == 7) {
        lone_tries += inputs.size() == 1 ? 1 : 0;
        throw std::runtime_error("not seven");
      }
    }
  });
  picky.from(stages.add<feed>("input", feed{.count = 50})).batch(10, 10).retries(4);
  stages.add<work>("sink", work{}).from(picky);
  EXPECT_EQ(run_to_end(stages)["error"], R"(stage "picky" failed on task input.7: not seven)");
  EXPECT_EQ(lone_tries, 1) << "a batch with a least size has its further tries whole";

  picky.batch(10).on_failure("skip");
  lone_tries = 0;
  virtual_journal journal;
  const auto cluster = journal.start(make_plan(stages, {{2}}), 0);
  cluster->run();
  EXPECT_EQ(lone_tries, 5);
  EXPECT_THAT(journal.skipped(), ElementsAre("picky input.7"));
  EXPECT_EQ(cluster->report()["stages"]["picky"]["failed"], 1);
  EXPECT_EQ(cluster->report()["stages"]["sink"]["completed"], 49);
}

TEST(failing_steps, do_not_repeat_what_a_generator_has_sent_on) {
  bool has_failed = false;
  std::vector<int> parts;
  pipeline stages;
  auto split = stages.add("split", [&](const task&) -> generator {
    for (int part = 0; part < 5; ++part) {
      if (part == 3 && !std::exchange(has_failed, true)) {
        throw std::runtime_error("once");
      }
      co_yield task().set_field("part", part);
    }
  });
  stages.add("sink", [&](const task& part) { parts.push_back(part.field("part")); })
      .from(split.from(stages.add<feed>("input", feed{.count = 1})))
      .ordered();
  EXPECT_EQ(run_to_end(stages)["stages"]["split"]["retried"], 1);
  EXPECT_THAT(parts, ElementsAre(0, 1, 2, 3, 4));
}

}  // namespace
}  // namespace spillway::test
