#include "runtime/flow/message_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/flow/follower_tree.hpp"
#include "runtime/model/replica_places.hpp"

namespace spillway {
namespace {

class checker {
 public:
  checker(const plan& planned, int sender, int receiver)
      : plan_(planned), stages_(planned.stages), sender_(sender), receiver_(receiver) {}

  void check(const flow_message& said) const {
    check_all(said.publications);
    check_all(said.deliveries);
    check_all(said.spent_marks);
    check_all(said.gaps);
    check_all(said.replica_batches);
    check_all(said.last_rounds);
    check_all(said.pauses);
    check_all(said.answers);
    check_all(said.lag_notices);
    check_all(said.epoch_orders);
    check_all(said.epoch_reports);
    check_all(said.snapshots);
  }

 private:
  void expect(bool fits, std::string_view what, stage_id id) const {
    if (!fits) {
      throw std::runtime_error(fmt::format(
          R"(it sent {} for stage "{}" that the plan has no place for)", what, stages_[id].name));
    }
  }

  template <class T>
  void check_all(const std::vector<T>& all) const {
    for (const T& each : all) {
      check(each);
    }
  }

  void check(const flow_message::publication& said) const {
    const auto children = children_in_follower_tree(plan_, said.stage, said.output, sender_);
    expect(std::ranges::count(children, receiver_) > 0, "a version", said.stage);
  }

  void check(const flow_message::delivery& said) const {
    const planned_stage& stage = stages_[said.stage];
    expect(!stage.kind.is_source && std::ranges::binary_search(intake_ranks(stage), receiver_),
           "tasks", said.stage);
    check_all(said.envelopes);
  }

  void check(const flow_message::replica_batch& said) const {
    const planned_stage& stage = stages_[said.stage];
    expect(is_between_replicas(stage) && said.envelopes.size() <= stage.batch, "a round",
           said.stage);
    check_all(said.envelopes);
  }

  void check(const flow_message::last_round& said) const {
    expect(is_between_replicas(stages_[said.stage]), "a round", said.stage);
  }

  void check(const task_envelope& said) const {
    check_all(said.marks);
    check_all(said.spans);
  }

  void check(const group_mark& said) const {
    expect(stages_[said.gatherer].gather.has_value(), "part of a group", said.gatherer);
  }

  void check(const order_span& said) const {
    expect(stages_[said.orderer].ordered, "a place in an order", said.orderer);
  }

  void check(const flow_message::order_pause& said) const {
    const planned_stage& stage = stages_[said.orderer];
    expect(stage.ordered && stage.hosts.front() == sender_, "a pause", said.orderer);
  }

  void check(const addressed_answer& said) const {
    expect(
        !stages_[said.to.stage].asks.empty() && said.to.device < plan_.cluster.devices(receiver_),
        "an answer", said.to.stage);
  }

  void check(const flow_message::lag_notice& said) const {
    const planned_stage& leader = stages_[said.leader];
    const bool is_credit = said.what == flow_message::lag_notice::kind::credit;
    expect(leader.has_bounded_loop() &&
               (is_credit ? stages_[leader.loop->gate] : leader).hosts.front() == receiver_,
           "news of a loop", said.leader);
  }

  void check(const epoch_order& said) const {
    expect(is_commit_group(said.commit_group) && sender_ == 0, "an epoch's end", said.commit_group);
  }

  void check(const epoch_report& said) const {
    expect(is_commit_group(said.commit_group) && receiver_ == 0, "a report", said.commit_group);
  }

  void check(const node_snapshot& said) const {
    std::vector<stage_id> members;
    for (stage_id id = 0; id < stages_.size(); ++id) {
      if (stages_[id].commit_group == said.commit_group) {
        members.push_back(id);
      }
    }
    expect(is_commit_group(said.commit_group) && receiver_ == 0 &&
               std::ranges::equal(said.stages, members, {}, &saved_stage::stage),
           "a snapshot", said.commit_group);
  }

  [[nodiscard]] bool is_between_replicas(const planned_stage& stage) const {
    return takes_rounds(stage) && stage.hosts.front() == sender_ && stage.runs_on(receiver_);
  }
  [[nodiscard]] bool is_commit_group(stage_id id) const { return stages_[id].commit_group == id; }

  const plan& plan_;
  const std::vector<planned_stage>& stages_;
  int sender_;
  int receiver_;
};

}  // namespace

void expect_fit(const flow_message& said, const plan& planned, int sender, int receiver) {
  checker(planned, sender, receiver).check(said);
}

}  // namespace spillway
