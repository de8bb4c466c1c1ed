#include "gpu/host/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>

namespace spillway::gpu {

void doorbell::ring() {
  if (state_.exchange(rung) == listening) {
    syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  }
}

bool doorbell::wait(time_point deadline) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(deadline.time_since_epoch());
  const timespec limit{seconds.count(), (deadline.time_since_epoch() - seconds).count()};
  if (std::uint32_t expected = silent; state_.compare_exchange_strong(expected, listening)) {
    while (state_ == listening) {
      if (syscall(SYS_futex, &state_, FUTEX_WAIT_BITSET_PRIVATE, listening,
                  deadline == time_point::max() ? nullptr : &limit, nullptr,
                  FUTEX_BITSET_MATCH_ANY) != 0 &&
          errno == ETIMEDOUT) {
        break;
      }
    }
  }
  return state_.exchange(silent) == rung;
}

}  // namespace spillway::gpu
