#include <fmt/format.h>

#include <map>
#include <numeric>
#include <set>

#include "tests/command/command_fixture.hpp"

// The keys of actor pipelines, from a file, through real processes.
namespace spillway::test {
namespace {

class actors : public command_fixture, public testing::WithParamInterface<int> {
 protected:
  void run_with(const words& settings) const {
    words flags{"--nodes", std::to_string(GetParam()), "--set", "pipeline.plugins=actor_stages"};
    for (const std::string& setting : settings) {
      flags.insert(flags.end(), {"--set", "stages." + setting});
    }
    const command_result result = run(flags);
    ASSERT_EQ(result.status, 0) << result;
  }

  [[nodiscard]] std::vector<int> column(const char* field) const {
    std::vector<int> values;
    for (const json& line : results()) {
      values.push_back(line.at(field));
    }
    return values;
  }

  static std::vector<int> up_to(int count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }
};

INSTANTIATE_TEST_SUITE_P(nodes, actors, testing::Values(1, 2), testing::PrintToStringParamName());

TEST_P(actors, each_key_has_one_instance_that_sees_its_rows_in_order) {
  std::string table = "user,n\n";
  std::map<json, json> expected;
  for (int row = 0; row < 3000; ++row) {
    const std::string user = fmt::format("{:0{}}", row * 7 % 25, 1 + row % 2 * 2);
    table += fmt::format("{},{}\n", user, row);
    expected[user].push_back(row);
  }
  write_chain("", {"work uses = 'burn', with.ms = 0.05",
                   "collect uses = 'collect', key = 'user', ordered = true"});
  run_with({"source.uses=rows", "source.with.path=" + folder.write("t.csv", table).string()});
  std::map<json, json> found;
  for (const json& line : results()) {
    EXPECT_TRUE(found.emplace(line["key"], line["seen"]).second) << line["key"];
  }
  EXPECT_EQ(found, expected);
  const std::vector<int> nodes = column("node");
  EXPECT_EQ(std::ssize(std::set(nodes.begin(), nodes.end())), GetParam());
}

TEST_P(actors, a_slow_first_batch_and_a_short_last_one_arrive_in_order) {
  write_chain("count = 103", {"work uses = 'stamp_batch', batch = 10, instances = 2"});
  run_with({"results.ordered=true"});
  EXPECT_EQ(column("index"), up_to(103));
  EXPECT_LE(std::ranges::max(column("batch")), 10);
  for (const json& line : results()) {
    EXPECT_THAT(line["id"],
                testing::StartsWith(fmt::format("source.{}.", line["index"].get<int>())));
  }
}

TEST_P(actors, only_the_end_of_the_input_makes_a_batch_smaller_than_its_minimum) {
  write_chain("count = 23, rate = 500",
              {fmt::format("work uses = 'stamp_batch', batch = {{ min = 5, max = 5 }}, instances = "
                           "1, nodes = [{}]",
                           GetParam() - 1)});
  run_with({"results.ordered=true"});
  std::vector<int> sizes(20, 5);
  sizes.insert(sizes.end(), {3, 3, 3});
  EXPECT_EQ(column("batch"), sizes);
}

TEST_P(actors, a_full_queue_drops_its_oldest_and_order_passes_over_them) {
  write_chain("count = 300, rate = 3000",
              {"work uses = 'burn', with.ms = 10, queue = 4, when_full = 'drop_oldest'"});
  run_with({"results.ordered=true"});
  const std::vector<int> indexes = column("index");
  const json work = report()["stages"]["work"];
  EXPECT_GT(work["dropped"], 0);
  EXPECT_EQ(work["completed"], indexes.size());
  EXPECT_EQ(work["dropped"], 300 - indexes.size());
  EXPECT_EQ(std::ranges::adjacent_find(indexes, std::greater_equal()), indexes.end());
  EXPECT_EQ(indexes.back(), 299);
}

TEST_P(actors, tasks_that_keep_failing_are_skipped_and_order_passes_over_them) {
  write_chain("count = 50",
              {fmt::format("work uses = 'fault', with.on = [0, 7, 49], retries = 1, on_failure = "
                           "'skip', nodes = [{}]",
                           GetParam() - 1)});
  run_with({"results.ordered=true"});
  std::vector<int> expected = up_to(49);
  std::erase_if(expected, [](int index) { return index == 0 || index == 7; });
  EXPECT_EQ(column("index"), expected);
  EXPECT_EQ(report()["stages"]["work"]["failed"], 3);
  EXPECT_EQ(report()["stages"]["work"]["retried"], 3);
}

}  // namespace
}  // namespace spillway::test
