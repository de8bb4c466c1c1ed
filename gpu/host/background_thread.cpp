#include "gpu/host/background_thread.hpp"

#include <sched.h>
#include <unistd.h>

#include "gpu/host/thread_tuning.hpp"

namespace spillway::gpu {

background_thread::background_thread(const std::string& name)
    : thread_([this, name] {
        name_thread(name);
        thread_id_ = gettid();
        minder_bell_.ring();
        serve();
      }) {
  minder_bell_.wait();
  set_policy(thread_id_, SCHED_IDLE);
}

background_thread::~background_thread() {
  promote();
  closing_ = true;
  own_bell_.ring();
  thread_.join();
}

void background_thread::serve() {
  while (!closing_) {
    if (const auto* work = work_.load()) {
      (*work)();
      work_ = nullptr;
      minder_bell_.ring();
    }
    if (work_ == nullptr && !closing_) {
      own_bell_.wait();
    }
  }
}

void background_thread::run(const std::function<void()>& work, std::chrono::nanoseconds interval,
                            const std::function<void()>& check) {
  work_ = &work;
  own_bell_.ring();
  auto next_check = std::chrono::steady_clock::now() + interval;
  while (work_ != nullptr) {
    if (!minder_bell_.wait(next_check)) {
      check();
      next_check = std::chrono::steady_clock::now() + interval;
    }
    if (const auto* call = request_.load()) {
      (*call)();
      request_ = nullptr;
      own_bell_.ring();
    }
  }
  if (promoted_) {
    promoted_ = !set_policy(thread_id_, SCHED_IDLE);
  }
}

void background_thread::ask_minder(const std::function<void()>& call) {
  request_ = &call;
  minder_bell_.ring();
  while (request_ != nullptr) {
    own_bell_.wait();
  }
}

void background_thread::move_to(std::span<const int> cores) {
  pin_thread(thread_.native_handle(), cores);
}

std::chrono::nanoseconds background_thread::cpu_time() {
  clockid_t clock{};
  timespec time{};
  pthread_getcpuclockid(thread_.native_handle(), &clock);
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

bool background_thread::is_runnable() const { return gpu::is_runnable(thread_id_); }

void background_thread::promote() { promoted_ = promoted_ || set_policy(thread_id_, SCHED_OTHER); }

}  // namespace spillway::gpu
