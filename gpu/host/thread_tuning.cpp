#include "gpu/host/thread_tuning.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <ctime>
#include <fstream>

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

constexpr std::size_t most_cores_in_linux = 8192;
using core_set = std::array<cpu_set_t, most_cores_in_linux / CPU_SETSIZE>;

core_set set_of(std::span<const int> cores) {
  core_set set{};
  for (const int core : cores) {
    CPU_SET_S(core, sizeof set, set.data());
  }
  return set;
}

}  // namespace

void name_thread(const std::string& name) {
  constexpr std::size_t longest = 15;
  pthread_setname_np(pthread_self(), name.substr(0, longest).c_str());
}

void pin_thread(pthread_t thread, std::span<const int> cores) {
  const core_set set = set_of(cores);
  pthread_setaffinity_np(thread, sizeof set, set.data());
}

void pin_thread_by_id(pid_t thread, std::span<const int> cores) {
  const core_set set = set_of(cores);
  sched_setaffinity(thread, sizeof set, set.data());
}

void pin_beside_caller(pid_t thread) {
  for (core_set given{}, own{}; sched_getaffinity(0, sizeof own, own.data()) == 0 &&
                                !CPU_EQUAL_S(sizeof own, own.data(), given.data());
       given = own) {
    sched_setaffinity(thread, sizeof own, own.data());
  }
}

bool set_policy(pid_t thread, int policy) {
  const sched_param parameters{};
  return sched_setscheduler(thread, policy, &parameters) == 0;
}

bool is_runnable(pid_t thread) {
  const std::string number = std::to_string(thread);
  std::string status;
  std::getline(std::ifstream("/proc/" + number + "/task/" + number + "/stat"), status);
  // The state follows the thread's name, which is in parentheses.
  const std::size_t name_end = status.rfind(')');
  return name_end == std::string::npos || status.compare(name_end, 3, ") R") == 0;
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
