#include "deploy/stop_requests.hpp"

namespace spillway::deploy {

void stop_requests::update() {
  // `timeout`, and a terminal that hangs up, send one request twice.
  constexpr std::chrono::milliseconds echo_time{50};
  for (const int number : watch_.take_interruptions()) {
    const auto now = std::chrono::steady_clock::now();
    if (signal_ == 0) {
      signal_ = number;
      signalled_at_ = now;
      observer_.notice({},
                       "draining: accepted tasks will complete. Interrupt again to stop at once.");
    } else if (now - signalled_at_ > echo_time) {
      wants_stop_ = true;
    }
  }
}

}  // namespace spillway::deploy
