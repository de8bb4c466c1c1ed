#include <csignal>

#include "tests/launch/cluster_fixture.hpp"

namespace spillway::test {
namespace {

const words three_by_mpi{"--via=mpi", "--hosts=n[1-3]", "--cores=1"};

class by_mpirun : public cluster_fixture {
 protected:
  void SetUp() override { start_cluster("mpi", {"sshd", "ssh", "mpirun"}); }
};

TEST_F(by_mpirun, a_ledger_has_every_index_once) {
  write_ledger();
  expect_ledger_from_three_nodes(run_on_head(launch_words(three_by_mpi)));
  expect_no_process_left();
}

TEST_F(by_mpirun, the_users_own_mpirun_starts_the_nodes) {
  write_chain("count = 20", {"work uses = 'stamp_node', nodes = [2]"});
  const command_result result = run_on_head(
      words{"mpirun", "--bind-to", "none", "--host", "n1,n2,n3"} + launch_words({"--via=mpi"}));
  ASSERT_EQ(result.status, 0) << result;
  expect_every_index_once(20);
  EXPECT_EQ(results().front().at("node"), 2);
}

TEST_F(by_mpirun, ctrl_c_drains_and_the_launchers_death_ends_every_node) {
  write_chain("seconds = 600, rate = 100", {"work uses = 'pass'"});
  running_command first(on_head(launch_words(three_by_mpi)));
  ASSERT_TRUE(under_way()) << first.err();
  kill(-first.pid(), SIGINT);
  const command_result result = first.wait();
  EXPECT_EQ(result.status, 128 + SIGINT) << result;
  EXPECT_EQ(report().at("status"), "interrupted");

  remove_all(out);
  running_command second(on_head(launch_words(three_by_mpi)));
  ASSERT_TRUE(under_way()) << second.err();
  kill(second.pid(), SIGKILL);
  expect_no_process_left();
}

}  // namespace
}  // namespace spillway::test
