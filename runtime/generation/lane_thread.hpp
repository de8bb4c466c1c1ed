#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "gpu/host/background_thread.hpp"
#include "gpu/stream_group.hpp"
#include "runtime/generation/engine.hpp"
#include "runtime/host/lost_threads.hpp"

namespace spillway {

/// A thread that runs the step batches of one lane. That of a background lane on the host only
/// minds the thread that does, so that the engine's lock is never parked. On a GPU it submits the
/// work. That of a worker's lane only makes calls, and is started when it is first needed.
class lane_thread final : public lane_services {
 public:
  lane_thread(engine& owner, lane_id id);
  lane_thread(const lane_thread&) = delete;
  lane_thread& operator=(const lane_thread&) = delete;
  ~lane_thread() override;

  /// The dispatcher has given it work. A lane that gave itself the work needs no waking.
  void start_work(bool wake);
  /// Under the engine's lock; `follow_partition` then moves the threads, outside it.
  void set_partition(std::size_t partition) { partition_ = partition; }
  void follow_partition();
  /// For a background lane on the host.
  [[nodiscard]] gpu::background_thread& background() { return *background_; }
  void unpark();
  [[nodiscard]] clockid_t cpu_clock();
  /// Under the engine's lock. Whether its step waits for a thread that a fork has lost.
  bool waits_for_lost_thread();
  /// Waits for the work in hand. The thread is joined only on destruction, since until every lane
  /// has closed, another may still move it.
  void close();

  [[nodiscard]] run_time now() const override { return engine_.now(); }
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) override;
  [[nodiscard]] gpu::stream& stream() const override { return *gpu::entered_streams(); }
  [[nodiscard]] std::vector<held_gpu> gpus() const override { return gpus_; }
  void await_replicas(bool waiting) override;
  [[nodiscard]] std::shared_ptr<notice_box> notices() const override { return engine_.notices_; }
  [[nodiscard]] gpu_fault_watch* gpu_steps() const override;
  void lose_gpus(const std::string& failure, const gpu::device_error& error) override;
  [[nodiscard]] const caller_states* callers() const override { return engine_.callers_.get(); }
  std::shared_ptr<stage_actor> take_started(const instance_name& wanted) override;
  void notify(const std::string& line) override;
  [[nodiscard]] const std::filesystem::path& run_folder() const override;

 private:
  void start_thread(const std::string& name);
  void serve(const std::string& name);
  gpu::stream& enter_streams();
  void execute();
  void with_locks(const std::function<void()>& call);

  engine& engine_;
  const lane_id id_;
  /// Where its own thread works, which for a worker's lane is the host.
  const device_id device_;
  const bool on_core_;
  const bool calls_workers_;
  /// Of the step batch in hand.
  std::vector<held_gpu> gpus_;
  std::optional<gpu::stream_group> group_;
  std::atomic<std::size_t> partition_;
  /// While it runs a stage that may have captured the program's objects: the thread that does.
  std::atomic<pid_t> program_thread_ = 0;
  endless_wait_watch waits_;
  std::atomic<bool> has_thread_ = false;
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> closed_ = false;
  gpu::doorbell bell_;
  gpu::doorbell closed_bell_;
  std::optional<gpu::background_thread> background_;
  std::thread thread_;
};

}  // namespace spillway
