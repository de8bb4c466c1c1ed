#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/flow/order_buffer.hpp"
#include "runtime/flow/step_batch.hpp"
#include "runtime/state/epoch_messages.hpp"

namespace spillway {

/// What a stage takes for a task, and for a row of a block. Each is zero until it is known.
struct step_costs {
  duration task{};
  duration row{};
};

/// All that one node has to tell another about tasks, at one moment. It is applied in the order
/// of its members.
struct flow_message {
  /// A new version of a followed output.
  struct publication {
    stage_id stage = 0;
    std::size_t output = 0;
    std::uint64_t version = 0;
    task value;
    /// These are only some of its tensors, and the rest follow.
    bool is_partial = false;
  };

  /// The sender may publish this output again.
  struct publication_receipt {
    stage_id stage = 0;
    std::size_t output = 0;
  };

  struct delivery {
    stage_id stage = 0;
    /// The sender runs the stage too, and had no room.
    bool spilled = false;
    std::vector<task_envelope> envelopes;
  };

  /// Room regained on the link, because delivered tasks have been taken.
  struct credit {
    stage_id stage = 0;
    std::size_t tasks = 0;
    std::size_t bytes = 0;
    /// How many tasks of its own the sender has waiting for the stage.
    std::size_t backlog = 0;
    /// At the sender.
    step_costs costs = {};
  };

  /// One replica's part of a round.
  struct replica_batch {
    stage_id stage = 0;
    std::size_t replica = 0;
    std::vector<task_envelope> envelopes;
    /// In the order of the stage's `follows`. Of version 0 where the last batch's still holds.
    std::vector<versioned_task> leaders;
    /// The input has ended, and the replica is to finish.
    bool last = false;
    std::uint64_t epoch = 0;
  };

  /// To the first replica's node: the sender's replicas have ended this many rounds, and have room
  /// for outputs.
  struct round_count {
    stage_id stage = 0;
    std::uint64_t rounds = 0;
  };

  /// From the first replica's node: no more rounds of this epoch will come.
  struct last_round {
    stage_id stage = 0;
    std::uint64_t epoch = 0;
  };

  /// From an ordered stage whose buffer is full: hold back what is not needed at these fronts. With
  /// none, the pause is over.
  struct order_pause {
    stage_id orderer = 0;
    std::uint64_t number = 0;
    std::vector<order_front> fronts;
  };

  /// To an ordered stage: what it waits for can move only if more input comes, so end that pause.
  struct resume_request {
    stage_id orderer = 0;
    std::uint64_t pause = 0;
  };

  /// About a loop that has a `max_lag`. All but a credit go to the leader's node.
  struct lag_notice {
    enum class kind : std::uint8_t {
      /// The sender's instances of the follower have this version.
      has_version,
      /// The sender has no more of the leader's other inputs to deliver.
      side_inputs_ended,
      /// The gate has ended at this position.
      gate_ended,
      /// To the gate: it may let in the tasks before this position.
      credit,
    };
    stage_id leader = 0;
    kind what = kind::credit;
    std::uint64_t value = 0;
  };

  std::vector<publication> publications;
  std::vector<publication_receipt> receipts;
  std::vector<delivery> deliveries;
  /// Tokens that no task carries on.
  std::vector<group_mark> spent_marks;
  std::vector<order_span> gaps;
  std::vector<credit> credits;
  /// Stages for which the sender will deliver nothing more.
  std::vector<stage_id> drained;
  std::vector<replica_batch> replica_batches;
  std::vector<round_count> round_counts;
  std::vector<last_round> last_rounds;
  std::vector<order_pause> pauses;
  std::vector<resume_request> resume_requests;
  std::vector<addressed_answer> answers;
  std::vector<lag_notice> lag_notices;
  std::vector<epoch_order> epoch_orders;
  std::vector<epoch_report> epoch_reports;
  std::vector<node_snapshot> snapshots;
};

/// As messages that have the same effect in turn, and no delivery of more than `most_envelopes`.
void send_in_parts(flow_message whole, std::size_t most_envelopes,
                   const std::function<void(flow_message)>& send);

}  // namespace spillway
