#include "benchmarks/limits/side_process.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "gpu/device.hpp"
#include "gpu/host/thread_tuning.hpp"

namespace spillway::bench {
namespace {

[[noreturn]] void answer(std::vector<int> cores, const std::function<double()>& work,
                         int to) noexcept {
  alarm(60);
  const std::vector<int> available = gpu::host_device().partitions;
  for (int& core : cores) {
    core = available[core % available.size()];
  }
  gpu::pin_thread(pthread_self(), cores);
  const double value = work();
  _exit(write(to, &value, sizeof value) > 0 ? 0 : 1);
}

}  // namespace

side_process::side_process(const std::vector<int>& cores, const std::function<double()>& work)
    : pid_(checked(fork(), "start a process")) {
  if (pid_ == 0) {
    answer(cores, work, answer_.writer.get());
  }
  answer_.writer.close();
}

double side_process::result() {
  waitpid(pid_, nullptr, 0);
  double value = 0;
  if (read(answer_.reader.get(), &value, sizeof value) <= 0) {
    throw std::runtime_error("a process that measures a limit has failed");
  }
  return value;
}

double seconds_of(const std::function<void()>& action) {
  const auto began = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

double median_seconds(const std::function<void()>& action) {
  std::vector<double> seconds(timed_calls);
  std::ranges::generate(seconds, [&] { return seconds_of(action); });
  std::ranges::sort(seconds);
  return seconds[timed_calls / 2];
}

}  // namespace spillway::bench
