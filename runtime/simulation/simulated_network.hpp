#pragma once

#include <vector>

#include "runtime/data/seeded_random.hpp"
#include "runtime/simulation/simulated_node.hpp"

namespace spillway {

/// Carries the nodes' messages, each link's in order. Each node has one port in and one out.
class simulated_network {
 public:
  struct letter {
    int from = 0;
    flow_message message;
  };

  /// `world` must outlive it.
  simulated_network(simulated_world& world, std::uint64_t seed);

  void send(int from, int to, flow_message message);
  /// What a message's event stands for.
  letter take(std::size_t number) { return letters_.take(number); }
  /// Messages between the two nodes wait, until this time.
  void cut(int one, int other, run_time until);
  /// Those that were sent and will never arrive, having been joined to others.
  [[nodiscard]] std::uint64_t joined() const { return joined_; }

 private:
  /// What one node has been sent of the others' ends of one stage.
  struct end_notices {
    int sent = 0;
    int kept = 0;
    run_time last_arrival{};
  };
  struct port {
    run_time sending_until{};
    run_time receiving_until{};
  };

  run_time& last_arrival(int from, int to);
  run_time arrival_of(int from, int to, const flow_message& message);
  void post(run_time arrival, int to, letter sent);

  simulated_world& world_;
  seeded_random random_;
  shelf<letter> letters_;
  std::vector<port> ports_;
  /// By sender, and then by receiver.
  std::vector<run_time> last_arrivals_;
  /// By receiver, and then by stage.
  std::vector<end_notices> end_notices_;
  std::uint64_t joined_ = 0;
};

}  // namespace spillway
