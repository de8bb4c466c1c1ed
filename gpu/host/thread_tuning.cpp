#include "gpu/host/thread_tuning.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <ctime>

namespace spillway::gpu {
namespace {

/// The argument of sched_setattr(2), which glibc declares only from 2.41 on.
struct scheduling_attributes {
  std::uint32_t size, policy;
  std::uint64_t flags;
  std::int32_t nice;
  std::uint32_t priority;
  std::uint64_t runtime_ns, deadline_ns, period_ns;
};

}  // namespace

void name_thread(const std::string& name) {
  constexpr std::size_t longest = 15;
  pthread_setname_np(pthread_self(), name.substr(0, longest).c_str());
}

void pin_thread(pthread_t thread, std::span<const int> cores) {
  constexpr std::size_t most_cores_in_linux = 8192;
  std::array<cpu_set_t, most_cores_in_linux / CPU_SETSIZE> set{};
  for (const int core : cores) {
    CPU_SET_S(core, sizeof set, set.data());
  }
  pthread_setaffinity_np(thread, sizeof set, set.data());
}

void prefer_quick_wakeups() {
  prctl(PR_SET_TIMERSLACK, 1);
  scheduling_attributes attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0 &&
      attributes.policy == SCHED_OTHER) {
    attributes.runtime_ns = 100'000;  // The shortest slice that the kernel grants.
    syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

std::chrono::nanoseconds thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace spillway::gpu
