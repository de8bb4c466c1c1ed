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
  expect_ctrl_c_to_drain_and_a_kill_to_end_every_node(three_by_mpi);
}

}  // namespace
}  // namespace spillway::test
