#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <set>
#include <spillway/stage_tester.hpp>

#include "tests/support/command.hpp"

namespace spillway::test {
namespace {

using namespace std::chrono_literals;

std::filesystem::path pipeline_file() { return source_dir() / "examples/sessions/pipeline.toml"; }

task view(const char* user, int time) {
  return task().set_field("user", user).set_field("time", time).set_field("page", "/");
}

std::string summary(const json& session) {
  return session["user"].get<std::string>() + ' ' + session["page"].get<std::string>() + ' ' +
         session["views"].dump() + ' ' + session["seconds"].dump();
}

TEST(sessions, a_timer_closes_the_session_of_a_user_who_goes_quiet) {
  stage_tester test(pipeline::load(pipeline_file()), "sessions");
  test.send({view("ann", 0), view("bob", 10)});
  test.advance(900ms);
  test.send(view("ann", 60));
  test.restart();
  EXPECT_TRUE(test.take().empty());

  test.advance(100ms);
  batch closed = test.take();
  ASSERT_EQ(closed.size(), 1U);
  EXPECT_EQ(summary(closed[0].fields()), "bob / 1 0.0");

  test.advance(900ms);
  closed = test.take();
  ASSERT_EQ(closed.size(), 1U);
  EXPECT_EQ(summary(closed[0].fields()), "ann / 2 60.0");
  test.finish();
  EXPECT_TRUE(test.take().empty());
}

TEST(sessions, the_replay_keeps_the_events_apart_as_they_were) {
  stage_tester test(pipeline::load(pipeline_file()), "replay");
  test.send({view("ann", 7200), view("ann", 10'800)});
  test.advance(999ms);
  EXPECT_EQ(test.take().size(), 1U);
  test.advance(1ms);
  EXPECT_EQ(test.take().size(), 1U);
}

// With a timer that no busy machine can outlast.
TEST(sessions, the_log_gives_its_seven_sessions_on_two_nodes) {
  const scratch_folder folder;
  const command_result result =
      run_spillway({"run", pipeline_file(), "--nodes", "2", "--out", "run", "--set",
                    "stages.replay.with.speed=1e5", "--set", "stages.sessions.with.idle=1h"},
                   folder.path());
  ASSERT_EQ(result.status, 0) << result;
  std::multiset<std::string> found;
  for (const json& line : read_json_lines(folder.path() / "run/sessions.jsonl")) {
    found.insert(summary(line));
  }
  EXPECT_EQ(found, (std::multiset<std::string>{
                       "ann / 4 320.0", "007 /pricing 2 110.0", "7 /blog 1 0.0", "zoë / 2 105.0",
                       "007 /login 3 180.0", "ann /orders 2 120.0", "bob / 2 160.0"}));
}

}  // namespace
}  // namespace spillway::test
