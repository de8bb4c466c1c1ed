#pragma once

#include <memory>
#include <spillway/detail/stage_type.hpp>
#include <stdexcept>
#include <vector>

#include "gpu/open_device.hpp"
#include "runtime/execution/batch_limit.hpp"
#include "runtime/execution/generator_access.hpp"
#include "runtime/execution/output_router.hpp"
#include "runtime/execution/replica_link.hpp"

namespace spillway {

class node_memory;
class tenant;

/// What a lane does for the step that it is running.
class lane_services {
 public:
  virtual ~lane_services() = default;
  [[nodiscard]] virtual run_time now() const = 0;
  virtual void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) = 0;
  /// The calling thread has entered it.
  [[nodiscard]] virtual gpu::stream& stream() const = 0;
  /// The step begins or ceases to wait for other replicas. Its thread is not one that can be
  /// parked.
  virtual void await_replicas(bool /*waiting*/) {}
  /// As `context::gpus`.
  [[nodiscard]] virtual std::vector<held_gpu> gpus() const { return {}; }
  virtual void notify(const std::string& line) = 0;
  [[nodiscard]] virtual const std::filesystem::path& run_folder() const = 0;
};

/// One instance of a user's stage, with the context that it sees. All user code runs from here.
class stage_instance final : public context {
 public:
  /// `planned` must outlive it. The user's object is made by the stint that starts it.
  /// `number` is among the stage's instances on this node, whose pools are `memory`.
  stage_instance(const plan& planned, stage_id stage, int rank, std::size_t number,
                 std::shared_ptr<gpu::open_device> device, node_memory& memory);

  /// Makes it one of the stage's replicas, before any step runs. `board` must outlive it.
  void join(transport::switchboard& board, transport::host_collectives::membership own);

  /// Takes the stint's steps, and fills its results and outcome. What they throw is its failure.
  void execute(stint& work, lane_services& lane);

  void emit(task output) override;
  void emit(std::string_view output_name, task output) override;
  [[nodiscard]] task latest(std::string_view leader) const override;
  [[nodiscard]] std::uint64_t version(std::string_view leader) const override;
  [[nodiscard]] int width() const override { return width_; }
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) override;
  [[nodiscard]] bool on_gpu() const override;
  [[nodiscard]] void* stream() const override { return lane_->stream().handle(); }
  [[nodiscard]] int sm_count() const override { return lane_->stream().sm_count(); }
  void pace() override { lane_->stream().pace(); }

  [[nodiscard]] tensor allocate(dtype type, const std::vector<std::int64_t>& shape) override;
  [[nodiscard]] tensor to_device(const tensor& source) override;

  [[nodiscard]] int replica() const override { return link_.replica(); }
  [[nodiscard]] int replicas() const override { return static_cast<int>(planned_.replicas); }
  void all_reduce(tensor& values) override { link_.all_reduce(values, *this); }
  [[nodiscard]] tensor all_gather(const tensor& part) override {
    return link_.all_gather(part, *this);
  }
  void broadcast(tensor& values, int root) override { link_.broadcast(values, root, *this); }

  [[nodiscard]] std::chrono::nanoseconds elapsed() const override { return lane_->now(); }
  [[nodiscard]] int node() const override { return rank_; }
  [[nodiscard]] std::filesystem::path output_path(
      const std::filesystem::path& relative) const override;
  void log(std::string_view line) override;
  completion defer() override { throw std::logic_error("not built"); }
  std::function<void()> waker() override { throw std::logic_error("not built"); }
  void set_timer(duration, std::string_view) override { throw std::logic_error("not built"); }
  void cancel_timer(std::string_view) override { throw std::logic_error("not built"); }
  const json& key() const override { throw std::logic_error("not built"); }
  void retire() override { throw std::logic_error("not built"); }
  bool is_restoring() const override { return false; }
  std::vector<held_gpu> gpus() const override { return lane_->gpus(); }

 private:
  void take_steps(stint& work);
  void make_first_call(stint& work);
  bool claim_inputs(stint& work);
  void advance(stint::ending& outcome);
  void make_call();
  void abandon_call(stint::ending& outcome);
  void resume();
  void emit_on(std::size_t output, task item);
  std::size_t hand_over(stint& work);
  [[nodiscard]] const versioned_task& followed(std::string_view leader) const;
  [[nodiscard]] std::string describe_failure(std::string_view cause) const;

  const plan& plan_;
  const planned_stage& planned_;
  int rank_;
  std::shared_ptr<gpu::open_device> device_;
  std::shared_ptr<tenant> memory_;
  output_router router_;
  batch_limit batch_limit_;
  /// The call to `start` or `step` that is next, or under way with no output handed over.
  std::optional<stint::call> fresh_call_;
  replica_link link_;
  lane_services* lane_ = nullptr;
  int width_ = 1;
  const char* call_ = "start";
  std::vector<versioned_task> leaders_;
  /// By the step in progress, each with its output's position.
  std::vector<std::pair<std::size_t, task>> emitted_;
  run_time resume_at_{};
  std::unique_ptr<detail::any_stage> stage_;
  /// Last, so that it goes before what it refers to.
  generator generator_;
};

}  // namespace spillway
