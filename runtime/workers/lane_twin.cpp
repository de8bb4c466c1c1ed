#include "runtime/workers/lane_twin.hpp"

#include <sched.h>

#include <ctime>

#include "gpu/host/thread_tuning.hpp"

namespace spillway::workers {

lane_twin*& lane_twin::current() {
  thread_local lane_twin* current = nullptr;
  return current;
}

// Each lane has a twin of its own in a worker, because a thread cannot leave SCHED_IDLE.
void lane_twin::engage(remote_thread twin) {
  process_ = twin.process;
  thread_ = twin.thread;
  if (stint.background) {
    gpu::set_policy(twin.thread, sched_getscheduler(0));
  }
  gpu::pin_beside_caller(twin.thread);
}

void lane_twin::dismiss(duration cpu_time_used) {
  thread_ = 0;
  process_ = 0;
  used_ += cpu_time_used;
}

void lane_twin::move_to(std::span<const int> cores) const {
  if (const pid_t thread = thread_) {
    gpu::pin_thread_by_id(thread, cores);
  }
}

void lane_twin::promote() const {
  if (const pid_t thread = thread_) {
    gpu::set_policy(thread, SCHED_OTHER);
  }
}

duration lane_twin::process_cpu_time() const {
  timespec time{};
  if (clockid_t clock{}; process_ != 0 && clock_getcpuclockid(process_, &clock) == 0) {
    clock_gettime(clock, &time);
  }
  return std::chrono::seconds(time.tv_sec) + duration(time.tv_nsec);
}

bool lane_twin::is_runnable() const {
  const pid_t thread = thread_;
  return thread != 0 && gpu::is_runnable(thread);
}

}  // namespace spillway::workers
