#pragma once

#include <memory>
#include <vector>

#include "runtime/execution/lane_services.hpp"
#include "runtime/execution/output_router.hpp"
#include "runtime/execution/question_sender.hpp"
#include "runtime/execution/replica_link.hpp"
#include "runtime/execution/stage_actor.hpp"

namespace spillway {

class node_memory;
class memory_account;

/// Stands behind the context of whichever instance has its turn: it lends that a lane, a device,
/// memory and the link to other replicas, and collects what it emits.
class stage_caller {
 public:
  /// Each with its position among the stage's outputs, or one of the next two.
  using outputs = std::vector<std::pair<std::size_t, task>>;
  static constexpr std::size_t remainder = -1;
  static constexpr std::size_t skipped_row = -2;

  /// As for a `stage_runner`, whose `router` this is.
  stage_caller(const plan& planned, stage_id stage, int rank, std::size_t number,
               std::shared_ptr<gpu::open_device> device, node_memory& memory,
               output_router& router);
  stage_caller(const stage_caller&) = delete;
  stage_caller& operator=(const stage_caller&) = delete;

  void join(transport::switchboard& board, transport::host_collectives::membership own);

  /// For each step batch. No instance has its turn yet.
  void begin(lane_services& lane, const step_batch& work);
  /// Gives the cell's instance its turn, and makes its actor if there is none.
  void enter(actor_cell& cell, const step_batch& work);
  /// An instance of an earlier generation takes the place of the one that is starting.
  void adopt(const std::shared_ptr<stage_actor>& kept);

  /// Runs the call's generator to its next pause.
  void resume();
  void emit(std::string_view output_name, task output);
  std::uint64_t next_deferral() { return next_deferral_++; }

  /// What the step has emitted so far.
  [[nodiscard]] outputs& emitted() { return emitted_; }
  /// Whether a call has asked for a commit since this was last called.
  bool take_commit_request() { return std::exchange(requests_commit_, false); }
  std::optional<std::uint64_t> take_total() { return std::exchange(total_, std::nullopt); }

  [[nodiscard]] bool has_actor() const { return actor_ != nullptr; }
  [[nodiscard]] stage_actor& actor() const { return *actor_; }
  [[nodiscard]] call_frame& frame() const { return *actor_->frame_; }
  [[nodiscard]] actor_cell& cell() const { return *cell_; }
  [[nodiscard]] lane_services& lane() const { return *lane_; }
  [[nodiscard]] memory_account& memory() const { return *memory_; }
  [[nodiscard]] const std::shared_ptr<memory_account>& shared_memory() const { return memory_; }
  [[nodiscard]] replica_link& link() { return link_; }
  [[nodiscard]] question_sender& questions() { return questions_; }

 private:
  friend class stage_actor;

  const plan& plan_;
  stage_id id_;
  const planned_stage& planned_;
  int rank_;
  std::shared_ptr<gpu::open_device> device_;
  std::shared_ptr<memory_account> memory_;
  output_router& router_;
  replica_link link_;
  question_sender questions_;
  std::uint64_t next_deferral_;

  // Of the step batch.
  lane_services* lane_ = nullptr;
  int width_ = 1;
  std::size_t block_rows_ = 0;
  bool is_draining_ = false;
  actor_cell* cell_ = nullptr;
  stage_actor* actor_ = nullptr;

  // Of the step.
  outputs emitted_;
  bool requests_commit_ = false;
  std::optional<std::uint64_t> total_;
};

}  // namespace spillway
