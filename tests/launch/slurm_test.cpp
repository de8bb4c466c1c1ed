#include "tests/launch/cluster_fixture.hpp"

namespace spillway::test {
namespace {

const words three_by_slurm{"--via=slurm", "--nodes=3"};

class on_slurm : public cluster_fixture {
 protected:
  void SetUp() override { start_cluster("slurm", {"slurmctld", "slurmd", "sbatch", "munged"}); }
};

TEST_F(on_slurm, a_submitted_ledger_has_every_index_once) {
  file = folder.path() / "it's my données $1 %j/pipeline.toml";
  out = file.parent_path() / "out";
  write_ledger();
  const command_result result =
      run_on_head(launch_words(three_by_slurm + words{"--partition=main", "--time=10"}));
  expect_ledger_from_three_nodes(result);
  EXPECT_THAT(result.out, testing::HasSubstr("results"));
  expect_no_process_left();
}

TEST_F(on_slurm, an_allocation_is_used_whole_and_the_status_is_the_runs) {
  write_chain("count = 4", {"work uses = 'act', with.how = 'throw', nodes = [2]"});
  const command_result result =
      run_on_head(words{"salloc", "--nodes=3"} + launch_words({"--via=slurm"}));
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(result.out, testing::HasSubstr("[node 2] work: about to throw"));
  EXPECT_THAT(result.err, testing::HasSubstr("the model is missing"));
}

// Slurm ends a job in the same way when it preempts it, and at its time limit.
TEST_F(on_slurm, a_requeued_job_drains_and_resumes) {
  write_chain("count = 600, rate = 200", {"work uses = 'burn', with.ms = 2"});
  running_command launcher(on_head(launch_words(three_by_slurm)));
  ASSERT_TRUE(under_way()) << launcher.err();
  ASSERT_EQ(run_on_head({"scontrol", "requeue", "1"}).status, 0);
  ASSERT_TRUE(eventually([&] { return exists(out / "report.json"); })) << launcher.err();
  EXPECT_EQ(report().at("status"), "interrupted") << launcher.err();
  const std::size_t drained = results().size();
  const command_result result = launcher.wait();
  ASSERT_EQ(result.status, 0) << result;
  expect_every_index_once(600);
  EXPECT_EQ(report().at("stages").at("work").at("completed"), 600 - drained);
}

TEST_F(on_slurm, ctrl_c_drains_and_the_launchers_death_cancels) {
  expect_ctrl_c_to_drain_and_a_kill_to_end_every_node(three_by_slurm);
}

}  // namespace
}  // namespace spillway::test
