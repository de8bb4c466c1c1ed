#include <algorithm>
#include <array>
#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>
#include <future>

#include "benchmarks/limits/limits.hpp"
#include "benchmarks/limits/side_process.hpp"

namespace spillway::bench {
struct payload {
  std::array<std::byte, 64> bytes;
};
}  // namespace spillway::bench
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(spillway::bench::payload)

namespace spillway::bench {
namespace {

/// The last actor sends the first a new message for each that it gets, so mailboxes stay short.
double seconds_for_chain(std::size_t messages, int threads) {
  constexpr std::size_t under_way = 1024;
  caf::actor_system_config config;
  config.set("scheduler.max-threads", threads);
  caf::actor_system system(config);
  std::promise<void> done;
  std::array<caf::actor, 4> chain;
  std::size_t arrived = 0;
  for (std::size_t place = 0; place < chain.size(); ++place) {
    chain[place] = system.spawn([&, place](caf::event_based_actor* self) -> caf::behavior {
      return {[&, self, place](const payload& content) {
        if (place + 1 < chain.size()) {
          self->send(chain[place + 1], content);
        } else if (++arrived + under_way <= messages) {
          self->send(chain.front(), payload());
        } else if (arrived == messages) {
          done.set_value();
        }
      }};
    });
  }
  const double seconds = seconds_of([&] {
    for (std::size_t sent = 0; sent < std::min(under_way, messages); ++sent) {
      caf::anon_send(chain.front(), payload());
    }
    done.get_future().wait();
  });
  for (const caf::actor& each : chain) {
    caf::anon_send_exit(each, caf::exit_reason::user_shutdown);
  }
  system.await_all_actors_done();
  return seconds;
}

}  // namespace

double bare_actor_rate(std::size_t messages) {
  side_process timed({0, 1}, [&] {
    return std::min(seconds_for_chain(messages, 1), seconds_for_chain(messages, 2));
  });
  return static_cast<double>(messages) / timed.result();
}

}  // namespace spillway::bench
