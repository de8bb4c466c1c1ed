#include <gmock/gmock.h>

#include <random>
#include <spillway/spillway.hpp>

#include "tests/scheduling/seeds.hpp"
#include "tests/scheduling/virtual_run.hpp"

// Followers that feed their leaders, and stages that ask others, on clusters that lose nodes.
namespace spillway::test {
namespace {
using namespace std::chrono_literals;
using testing::ElementsAre;

class dice {
 public:
  explicit dice(std::uint64_t seed) : random_(seed) {}
  int between(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

 private:
  std::mt19937_64 random_;
};

json run_with_losses(const pipeline& stages, const cluster_shape& hosts, std::uint64_t seed,
                     int losses) {
  dice roll(seed);
  simulated_run run(make_plan(stages, hosts), virtual_setup(stages, hosts, seed));
  for (; losses > 0 && hosts.cores.size() > 1 && !run.is_over(); --losses) {
    run.run(roll.between(1100, 2500) * 1ms);
    if (!run.is_over()) {
      run.lose(roll.between(1, static_cast<int>(hosts.cores.size()) - 1), true);
    }
  }
  for (int generation = 0; generation < 20 && !run.is_over(); ++generation) {
    run.run(10min);
  }
  if (!run.is_over()) {
    run.break_off();
  }
  return run.report();
}

duration uneven(const task& input, duration usual) { return usual * (1 + input.index() * 7 % 5); }

struct sampler {
  int samples = 1;
  duration cost = 2ms;

  generator step(const task& prompt, context& ctx) const {
    for (int sample = 0; sample < samples; ++sample) {
      spend(uneven(prompt, cost));
      co_yield prompt.derive().set_field("updates", ctx.latest().field("updates"));
    }
  }
};

struct scorer {
  /// One prompt in so many brings nothing.
  std::uint64_t drops = 0;

  void step(const batch& samples, context& ctx) const {
    spend(uneven(samples.front(), 3ms));
    for (const task& sample : samples) {
      if (drops == 0 || sample.index() % drops != 1) {
        ctx.emit(sample);
      }
    }
  }
};

struct learning {
  std::vector<std::uint64_t> prompts;
  int updates = 0;
  int most_lag = 0;
};

struct learner {
  learning* at_finish;
  duration cost = 20ms;
  learning now = {};

  void start(context& ctx) const {
    if (!ctx.is_restoring()) {
      ctx.emit(task().set_field("updates", 0));
    }
  }
  void step(const batch& samples, context& ctx) {
    spend(cost);
    for (const task& sample : samples) {
      now.prompts.push_back(sample.index());
      now.most_lag = std::max(now.most_lag, now.updates - sample.field("updates").get<int>());
    }
    ctx.emit(task().set_field("updates", ++now.updates));
  }
  void finish() const { *at_finish = now; }
  [[nodiscard]] task save() const {
    return task({{"prompts", now.prompts}, {"updates", now.updates}, {"lag", now.most_lag}});
  }
  void restore(const task& state) {
    now = {state.field("prompts"), state.field("updates"), state.field("lag")};
  }
};

TEST(max_lag, every_sample_is_learned_once_in_order_and_within_the_bound) {
  constexpr std::uint64_t prompts = 240;
  for (const std::uint64_t seed : seeds(60)) {
    SCOPED_TRACE(testing::Message() << "SPILLWAY_SEED=" << seed);
    dice roll(seed);
    const int bound = roll.between(0, 3);
    const int samples = roll.between(1, 3);
    const std::uint64_t drops = roll.between(0, 1) * roll.between(2, 5);
    const int batch_size = samples * roll.between(1, 4);
    learning learned;
    pipeline stages;
    auto source = stages.add("prompts", "arrivals").with({{"count", prompts}});
    auto before = roll.between(0, 1) == 0 ? source : stages.add("read", "pass").from(source);
    auto sample = stages.add<sampler>("sample", sampler{samples}).from(before);
    sample.follows("learn").max_lag(bound);
    auto score = stages.add<scorer>("score", scorer{drops}).from(sample);
    roll.between(0, 1) == 0 ? score.gather(before) : score.batch(3);
    stages.add<learner>("learn", learner{&learned}).from(score).batch(batch_size);

    const cluster_shape hosts{std::vector(roll.between(1, 3), roll.between(1, 4))};
    const json report = run_with_losses(stages, hosts, seed, roll.between(0, 2));
    ASSERT_EQ(report.at("status"), "done") << report.value("error", "");
    std::vector<std::uint64_t> wanted;
    for (std::uint64_t prompt = 0; prompt < prompts; ++prompt) {
      wanted.insert(wanted.end(), drops == 0 || prompt % drops != 1 ? samples : 0, prompt);
    }
    ASSERT_EQ(learned.prompts, wanted);
    EXPECT_EQ(learned.updates, (wanted.size() + batch_size - 1) / batch_size);
    EXPECT_LE(learned.most_lag, bound);
    EXPECT_LE(report.at("stages").at("learn").at("lag").at("max"), bound);
  }
}

TEST(max_lag, stages_that_alternate_lose_no_time_and_a_lag_lets_them_overlap) {
  const auto seconds_with = [](int bound) {
    learning learned;
    pipeline stages;
    auto source = stages.add("prompts", "arrivals").with({{"count", 500}});
    auto sample = stages.add<sampler>("sample", sampler{1, 5ms}).from(source).instances(1);
    sample.follows("learn").max_lag(bound);
    stages.add<learner>("learn", learner{&learned, 75ms}).from(sample).batch(5);
    return run_with_losses(stages, {{2}}, 1, 0).at("seconds").get<double>();
  };
  // Each of 100 rounds samples for 75 ms, and learns for as long.
  EXPECT_NEAR(seconds_with(0), 15.0, 0.3);
  EXPECT_NEAR(seconds_with(1), 7.5, 0.4);
}

struct one_for_each_version {
  static generator produce(context& ctx) {
    for (int sent = 0; sent < 50; ++sent) {
      co_yield task().set_field("updates", ctx.latest().field("updates"));
      co_yield next_version{};
    }
  }
};

TEST(next_version, a_source_wakes_once_for_each_version) {
  learning learned;
  pipeline stages;
  auto source = stages.add<one_for_each_version>("source").follows("learn");
  stages.add<learner>("learn", learner{&learned}).from(source).nodes({1});
  ASSERT_EQ(run_with_losses(stages, {{1, 1}}, 1, 0).at("status"), "done");
  EXPECT_EQ(learned.updates, 50);
  EXPECT_EQ(learned.most_lag, 0);
}

constexpr int accounts = 5;

struct account {
  int count = 0;

  task step(const task& question) {
    spend(uneven(question, 500us));
    return task().set_field("count", ++count);
  }
  [[nodiscard]] task save() const { return task().set_field("count", count); }
  void restore(const task& state) { count = state.field("count"); }
};

struct agent {
  /// Of the indexes whose first try is to throw, between its questions.
  std::set<std::uint64_t>* to_throw;

  generator step(const task& input, context& ctx) const {
    const task asked = task().set_field("account", input.index() % accounts);
    const task first = co_await ctx.ask("ledger", asked);
    spend(uneven(input, 2ms));
    if (to_throw->erase(input.index()) > 0) {
      throw std::runtime_error("once");
    }
    const task second = co_await ctx.ask("ledger", asked);
    const json counts = json::array({first.field("count"), second.field("count")});
    co_yield input.derive().set_field("counts", counts);
  }
};

struct tally {
  json* at_finish;
  json counts = json(accounts, json::array());

  void step(const task& input) {
    std::ranges::copy(input.field("counts"), std::back_inserter(counts[input.index() % accounts]));
  }
  void finish() const { *at_finish = counts; }
  [[nodiscard]] task save() const { return task().set_field("counts", counts); }
  void restore(const task& state) { counts = state.field("counts"); }
};

TEST(asks, each_effect_on_state_counts_once_through_retries_and_losses) {
  constexpr int tasks = 500;
  for (const std::uint64_t seed : seeds(40)) {
    SCOPED_TRACE(testing::Message() << "SPILLWAY_SEED=" << seed);
    dice roll(seed);
    std::set<std::uint64_t> to_throw{0, 77, 250, 499};
    json counts;
    pipeline stages;
    auto source = stages.add("source", "arrivals").with({{"count", tasks}, {"rate", 120}});
    auto asked = stages.add<account>("ledger").key("account").queue(roll.between(1, 20));
    auto asker = stages.add<agent>("agent", agent{&to_throw}).from(source).asks(asked);
    asker.concurrency(roll.between(1, 8));
    stages.add<tally>("tally", tally{&counts}).from(asker);

    const cluster_shape hosts{std::vector(roll.between(1, 3), roll.between(1, 3))};
    const json report = run_with_losses(stages, hosts, seed, roll.between(0, 2));
    ASSERT_EQ(report.at("status"), "done") << report.value("error", "");
    std::vector<int> wanted(2 * tasks / accounts);
    std::iota(wanted.begin(), wanted.end(), 1);
    ASSERT_EQ(counts.size(), accounts);
    for (std::vector<int> given : counts) {
      std::ranges::sort(given);
      ASSERT_EQ(given, wanted);
    }
  }
}

TEST(asks, a_step_that_waits_for_its_answer_holds_no_core) {
  std::set<std::uint64_t> none;
  json counts;
  pipeline stages;
  auto source = stages.add("source", "arrivals").with({{"count", accounts}});
  auto asker = stages.add<agent>("agent", agent{&none}).from(source).asks("ledger");
  stages.add<account>("ledger").key("account");
  stages.add<tally>("tally", tally{&counts}).from(asker);
  ASSERT_EQ(run_with_losses(stages, {{1}}, 1, 0).at("status"), "done");
  EXPECT_THAT(counts.at(accounts - 1), ElementsAre(1, 2));
}

}  // namespace
}  // namespace spillway::test
