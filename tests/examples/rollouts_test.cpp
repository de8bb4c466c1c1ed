#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "examples/rollouts/cart_pole.hpp"
#include "examples/rollouts/policy.hpp"
#include "tests/support/command.hpp"
#include "tests/support/killing.hpp"

namespace spillway::test {
namespace {

using rollouts::cart_pole;

json result_of(std::vector<std::string> flags) {
  const scratch_folder folder;
  flags.insert(flags.begin(), {binary_dir() / "bin/rollouts", "--out", "run"});
  const command_result result = running_command(flags, folder.path()).wait();
  EXPECT_EQ(result.status, 0) << result;
  const auto lines = read_json_lines(folder.path() / "run/result.jsonl");
  EXPECT_EQ(lines.size(), 1);
  return lines.at(0);
}

TEST(rollouts_example, the_cart_pole_has_the_classic_dynamics) {
  cart_pole cart;
  cart.push(true);
  EXPECT_NEAR(cart.velocity, 0.02 * 400 / 41, 1e-12);
  EXPECT_NEAR(cart.angular_velocity, -0.02 * 600 / 41, 1e-12);
  int steps = 1;
  for (; !cart.has_failed(); ++steps) {
    cart.push(true);
  }
  EXPECT_EQ(steps, 9);
}

TEST(rollouts_example, learns_to_balance_on_one_node_or_two_and_ends_by_itself) {
  for (const std::string nodes : {"1", "2"}) {
    const json result = result_of({"--nodes", nodes, "--set", "stages.learner.with.seed=" + nodes});
    EXPECT_GE(result["mean_steps"], 475);
    EXPECT_GE(result["recent_steps"], 495);
    std::mt19937_64 random(99);
    int steps = 0;
    for (int episode = 0; episode < 100; ++episode) {
      steps += rollouts::balance(result["weights"], random);
    }
    EXPECT_GE(steps, 475 * 100);
  }
}

TEST(rollouts_example, a_killed_run_keeps_what_it_had_learned) {
  constexpr std::size_t updates = 1500;
  const scratch_folder folder;
  const auto out = folder.path() / "run";
  std::vector<std::string> words{binary_dir() / "bin/rollouts",
                                 "--out",
                                 out,
                                 "--set",
                                 "stages.learner.with.goal=501",
                                 "--set",
                                 "stages.learner.with.most_updates=" + std::to_string(updates)};
  const std::size_t done = kill_once_committed(words, out, {{"requests", 100}}).at("requests");
  words.emplace_back("--resume");
  const command_result resumed = running_command(words).wait();
  ASSERT_EQ(resumed.status, 0) << resumed;
  const json result = read_json_lines(out / "result.jsonl").at(0);
  EXPECT_EQ(result["updates"], updates);
  EXPECT_GE(result["mean_steps"], 475);
  // A few rollouts are under way when the learner says that it is done.
  EXPECT_LT(read_json(out / "report.json")["stages"]["learner"]["completed"], updates - done + 50);
}

TEST(rollouts_example, does_not_balance_before_it_has_learned) {
  const json result = result_of({"--set", "stages.learner.with.most_updates=0"});
  EXPECT_LT(result["mean_steps"], 20);
}

}  // namespace
}  // namespace spillway::test
