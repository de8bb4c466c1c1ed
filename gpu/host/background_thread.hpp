#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <thread>

#include "gpu/host/doorbell.hpp"

namespace spillway::gpu {

/// A thread in SCHED_IDLE, which any other thread on its core displaces at once.
///
/// It can be parked at any instruction, so it must never hold a lock that others need. It is
/// therefore driven by an ordinary thread, its minder, which does that kind of work for it.
class background_thread {
 public:
  explicit background_thread(const std::string& name);
  background_thread(const background_thread&) = delete;
  background_thread& operator=(const background_thread&) = delete;
  ~background_thread();

  /// For the minder: runs `work` here and waits for it, calling `check` at each `interval`.
  void run(const std::function<void()>& work, std::chrono::nanoseconds interval,
           const std::function<void()>& check);
  /// For `work`: has the minder make this call, and waits for it.
  void ask_minder(const std::function<void()>& call);

  void move_to(std::span<const int> cores);
  [[nodiscard]] std::chrono::nanoseconds cpu_time();
  /// It wants a core, as opposed to sleeping or waiting for I/O.
  [[nodiscard]] bool is_runnable() const;
  /// Lets it compete as an ordinary thread until its work ends, if the process has the privilege.
  void promote();

 private:
  void serve();

  std::atomic<const std::function<void()>*> work_ = nullptr;
  std::atomic<const std::function<void()>*> request_ = nullptr;
  std::atomic<bool> closing_ = false;
  std::atomic<int> thread_id_ = 0;
  bool promoted_ = false;
  doorbell own_bell_;
  doorbell minder_bell_;
  std::thread thread_;
};

}  // namespace spillway::gpu
