#include <gmock/gmock.h>

#include <condition_variable>
#include <mutex>
#include <set>
#include <spillway/spillway.hpp>
#include <thread>

#include "gpu/device.hpp"
#include "tests/support/files.hpp"

// Real threads and actors. Where steps wait for each other, the wait fails unless the property
// holds.
namespace spillway {
namespace {
using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

/// A count that threads can wait for.
class tally {
 public:
  void add() {
    const std::scoped_lock lock(mutex_);
    ++count_;
    changed_.notify_all();
  }
  void await(int count) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, 60s, [&] { return count_ >= count; })) {
      throw std::runtime_error("waited in vain");
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int count_ = 0;
};

class live_node : public testing::Test {
 protected:
  stage_ref numbers(int count, const std::string& name = "numbers") {
    return stages.add(name, [count]() -> generator {
      for (int number = 0; number < count; ++number) {
        co_yield task().set_field("number", number);
      }
    });
  }
  json run_on(int cores) { return run(stages, {.out = folder.path() / "run", .cores = cores}); }
  std::string failure() {
    try {
      run_on(1);
    } catch (const run_error& error) {
      return error.what();
    }
    return "no failure";
  }

  test::scratch_folder folder;
  pipeline stages;
};

class two_cores : public live_node {
 protected:
  void SetUp() override {
    if (gpu::host_device().partitions.size() < 2) {
      GTEST_SKIP() << "needs two cores";
    }
  }
};

struct total {
  int sum = 0;
  void step(const task& input) { sum += input.field("number").get<int>(); }
  [[nodiscard]] task finish() const { return save(); }
  [[nodiscard]] task save() const { return task().set_field("sum", sum); }
  void restore(const task& state) { sum = state.field("sum"); }
};

TEST_F(live_node, a_task_that_is_kept_or_forked_keeps_its_id_while_its_outputs_go_on) {
  std::vector<task> kept;
  std::multiset<std::string> ends;
  const auto first = stages.add("first", "pass").from(numbers(1));
  const auto keep =
      stages.add("keep", [&](const task& input) { return kept.emplace_back(input); }).from(first);
  const auto left = stages.add("left", "pass").from(keep);
  const auto right = stages.add("right", [](const task&) { return task(); }).from(keep);
  const auto last = stages.add("last", "pass").from(left).from(right);
  stages
      .add("note",
           [&](const task& input) {
             ends.insert(input.id() + " by " + std::string(input.sender()));
           })
      .from(last);
  run_on(1);
  EXPECT_EQ(kept.at(0).id(), "numbers.0.first.0");
  EXPECT_EQ(kept.at(0).sender(), "first");
  EXPECT_THAT(ends, ElementsAre("numbers.0.first.0.keep.0.left.0.last.0 by last",
                                "numbers.0.first.0.keep.0.right.0.last.0 by last"));
}

TEST_F(live_node, a_stateful_stage_sees_every_task_once_and_emits_as_it_finishes) {
  std::vector<int> sums;
  const auto odd = stages
                       .add("odd",
                            [](const task& input) {
                              return input.index() % 2 == 1 ? std::optional(input) : std::nullopt;
                            })
                       .from(numbers(20'000));
  stages.add("print", [&](const task& input) { sums.push_back(input.field("sum")); })
      .from(stages.add<total>("total").from(odd));
  const json report = run_on(2);
  EXPECT_THAT(sums, ElementsAre(10'000 * 10'000));
  EXPECT_EQ(report["stages"]["odd"]["emitted"], 10'000);
  EXPECT_EQ(json::parse(test::read_file(folder.path() / "run/report.json")), report);
}

TEST_F(live_node, outputs_inherit_fields_and_name_their_path) {
  std::vector<task> results;
  const auto split = stages
                         .add("split",
                              [](const task&, context& ctx) {
                                ctx.emit(task().set_field("half", "left"));
                                ctx.emit(task().set_field("half", "right").set_field("number", -1));
                              })
                         .from(numbers(1));
  stages.add("keep", [&](const task& input) { results.push_back(input); }).from(split);
  run_on(1);
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(results[0].fields(), (json{{"number", 0}, {"half", "left"}}));
  EXPECT_EQ(results[1].fields(), (json{{"number", -1}, {"half", "right"}}));
  EXPECT_EQ(results[1].id(), "numbers.0.split.1");
  EXPECT_EQ(results[1].sender(), "split");
}

TEST_F(live_node, a_failure_names_the_stage_the_task_and_the_cause) {
  stages
      .add("picky",
           [](const task& input) { (void)input.field(input.index() == 7 ? "x" : "number"); })
      .from(numbers(50));
  EXPECT_EQ(failure(),
            R"(stage "picky" failed on task numbers.7: the task has no field "x", only "number")");
  const json report = json::parse(test::read_file(folder.path() / "run/report.json"));
  EXPECT_EQ(report["stages"]["picky"]["completed"], 7);
  EXPECT_EQ(report["stages"]["picky"]["failed"], 1);
}

TEST_F(live_node, a_batch_step_that_loses_track_of_a_gathered_task_is_an_error) {
  const auto source = numbers(3);
  const auto careless =
      stages.add("careless", [](const batch&) { return task(); }).from(source).batch(2);
  stages.add("join", [](const batch&) {}).from(careless).gather(source);
  EXPECT_THAT(failure(), HasSubstr("derive()"));
}

TEST_F(live_node, an_unknown_output_is_an_error) {
  stages.add("typo", [](const task& input, context& ctx) { ctx.emit("sied", input); })
      .from(numbers(1));
  EXPECT_THAT(failure(), HasSubstr(R"(it emitted on "sied")"));
}

TEST_F(live_node, a_run_that_can_never_go_on_says_so) {
  auto actor = stages.add("actor", [](task input) { return input; }).from(numbers(3));
  actor.follows(stages.add("critic", [](task input) { return input; }).from(actor));
  EXPECT_THAT(failure(), HasSubstr(R"("actor" waits for a first version of "critic")"));
}

TEST_F(live_node, a_generator_sleeps_without_holding_the_only_core) {
  std::vector<std::string> order;
  stages.add("sleeper", [&](context& ctx) -> generator {
    while (order.empty()) {
      const auto time = ctx.elapsed() + 5ms;
      co_yield wait_until{time};
      EXPECT_GE(ctx.elapsed(), time);
    }
    order.emplace_back("woke");
  });
  stages.add("other", [&](const task&) { order.emplace_back("ran"); }).from(numbers(1));
  run_on(1);
  EXPECT_THAT(order, ElementsAre("ran", "woke"));
}

struct conversation {
  static inline const stage_traits traits{.only_waits = true};
  tally* answers;

  [[nodiscard]] generator produce() const {
    for (int asked = 1; asked <= 3000; ++asked) {
      co_yield task();
      if (asked % 1000 == 777) {
        answers->await(asked);
      }
    }
  }
};

TEST_F(live_node, a_source_that_blocks_holds_back_nothing_that_it_has_emitted) {
  tally answers;
  stages.add("answer", [&](const task&) { answers.add(); })
      .from(stages.add<conversation>("ask", &answers));
  EXPECT_EQ(run_on(1)["stages"]["answer"]["completed"], 3000);
}

TEST_F(two_cores, one_long_step_among_quick_ones_holds_up_no_other_task) {
  tally done;
  stages
      .add("mostly-quick",
           [&](const task& input) { input.index() == 3333 ? done.await(4999) : done.add(); })
      .from(stages.add("input", "arrivals").with({{"count", 5000}}));
  EXPECT_EQ(run_on(2)["stages"]["mostly-quick"]["completed"], 5000);
}

TEST_F(two_cores, a_step_widens_onto_an_idle_core_and_gets_its_exceptions_back) {
  stages.add("wide", [](context& ctx) -> generator {
    for (int round = 0; round < 50; ++round) {
      tally present;
      std::array<std::thread::id, 2> threads;
      std::atomic<int> nested = 0;
      ctx.parallel_for(2, [&](std::size_t half) {
        threads[half] = std::this_thread::get_id();
        present.add();
        present.await(2);
        ctx.parallel_for(3, [&](std::size_t) { ++nested; });
      });
      EXPECT_NE(threads[0], threads[1]);
      EXPECT_EQ(nested, 6);
      EXPECT_THROW(ctx.parallel_for(8, [](std::size_t part) { std::vector<int>(5).at(part) = 1; }),
                   std::out_of_range);
      co_yield next_step{};
    }
  });
  run_on(2);
}

TEST_F(two_cores, a_wide_step_gets_both_cores_beside_a_busy_stage) {
  stages
      .add("wide",
           [&](const task&, context& ctx) {
             EXPECT_EQ(ctx.width(), 2);
             tally present;
             ctx.parallel_for(2, [&](std::size_t) {
               present.add();
               present.await(2);
             });
           })
      .from(numbers(40))
      .width(2);
  stages.add("narrow", "burn").with({{"ms", 2}}).from("numbers");
  EXPECT_EQ(run_on(2)["stages"]["wide"]["completed"], 40);
}

struct after_two {
  static inline const stage_traits traits{.only_waits = true};
  tally* awaited;

  [[nodiscard]] generator produce() const {
    awaited->await(2);
    co_yield task();
  }
};

TEST_F(two_cores, an_owner_takes_its_core_back_in_the_middle_of_a_borrowed_step) {
  tally borrowing;
  tally owner_done;
  stages
      .add("borrower",
           [&](const task&) {
             borrowing.add();
             owner_done.await(1);
           })
      .from(stages.add("two", "arrivals").with({{"count", 2}}))
      .share(0.5);
  stages.add("owner", [&](const task&) { owner_done.add(); })
      .from(stages.add<after_two>("later", &borrowing))
      .share(0.5);
  EXPECT_EQ(run_on(2)["stages"]["borrower"]["completed"], 2);
}

}  // namespace
}  // namespace spillway
