// Has no stages. Loading it puts each node of the run in ./out into the network namespace
// "nodeRANK", before the node opens any socket.
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <spillway/plugin.hpp>
#include <string>

namespace {

/// The launcher writes the pid file just after the fork.
std::string own_rank() {
  constexpr int most_nodes = 8;
  for (int rank = 0;; rank = (rank + 1) % most_nodes) {
    pid_t written = 0;
    std::ifstream("out/nodes/" + std::to_string(rank) + ".pid") >> written;
    if (written == getpid()) {
      return std::to_string(rank);
    }
    sched_yield();
  }
}

void enter_own_network() {
  const std::string file = "/run/netns/node" + own_rank();
  if (setns(open(file.c_str(), O_RDONLY | O_CLOEXEC), CLONE_NEWNET) != 0) {
    std::abort();
  }
}

[[gnu::constructor]] void watch_forks() { pthread_atfork(nullptr, nullptr, enter_own_network); }

}  // namespace

SPILLWAY_PLUGIN(stages) { static_cast<void>(stages); }
