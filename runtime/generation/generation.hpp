#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/cluster/generation_end.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/node/node.hpp"
#include "runtime/observation/step_record.hpp"

namespace spillway {

/// One node's part in a run, for as long as the same nodes run the same plan: its flow, lanes,
/// actors and links. Nothing of it reaches a later generation, but the instances that it leaves
/// with the node.
class generation {
 public:
  struct outcome {
    /// Null except on rank 0.
    json report;
    generation_end end;
  };

  /// `host` must outlive it, and have no other. On rank 0, `on_progress` gets the report so far a
  /// few times a second, on a thread of the generation's.
  generation(node& host, const plan& planned, node_settings settings,
             std::function<void(const json&)> on_progress = {});
  generation(const generation&) = delete;
  generation& operator=(const generation&) = delete;
  /// Does not wait for the steps that are running.
  ~generation();

  /// Bytes that let other nodes reach this one. Empty if it has no peers.
  [[nodiscard]] std::string address() const;
  /// Joins the other nodes, whose addresses are given by rank, and begins when all have. One that
  /// `only_warms_up` begins at once, and ends as done when its stages have started.
  void start(const std::vector<std::string>& addresses);

  // On rank 0, from any thread.
  /// Ends the sources, and completes what they have emitted.
  void drain();
  /// Commits what is under way, and ends as interrupted with no stage finished.
  void hand_over();
  /// A node has died or frozen, so this generation ends.
  void lose(int rank, const std::string& cause);

  // From any thread.
  /// Has `wait` return at once, since nobody needs its outcome.
  void abandon();
  /// Nobody waits for the answer to that request any more.
  void hear_of_caller(std::uint64_t request, caller_state state);
  /// `changed` differs from its plan in the shares alone.
  void change_shares(std::shared_ptr<const plan> changed);
  /// Those since the last call, if it `records_steps`.
  recorded_steps take_steps();

  /// Whether `wait` will not block, or else false after that long.
  bool ends_within(duration time);
  /// Blocks until it has ended, and the journal is closed. Steps may still be running.
  outcome wait();

 private:
  struct parts;
  std::shared_ptr<parts> parts_;
};

}  // namespace spillway
