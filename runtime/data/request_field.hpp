#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <spillway/task.hpp>
#include <string_view>

namespace spillway {

/// The field that ties a task to its caller. It holds the request's `number`, the position of its
/// `model`, and how it wants its answer.
inline constexpr const char* request_field = "request";

/// It is no input and no output.
inline bool is_runtimes_field(std::string_view name) {
  return name == request_field || name == "versions";
}

/// Nothing if the task comes from no request.
std::optional<std::uint64_t> request_number(const task& item);

/// What goes to the reply in place of a result. `status` is HTTP's.
task failure_of_request(const task& input, int status, std::string_view cause);

/// A task's place in a reply that is sent in pieces: one link of a chain from `first_joint` to
/// `last_joint`. A step cuts its input's span into one for each output, and what is left goes to
/// the server as a gap. So that can put the pieces in order, and knows when it has all.
struct reply_span {
  static constexpr std::uint64_t first_joint = 0;
  static constexpr std::uint64_t last_joint = 1;

  std::uint64_t from = first_joint;
  std::uint64_t to = last_joint;
};

/// Nothing unless the task is part of such a reply.
std::optional<reply_span> reply_span_of(const task& item);
/// `item` has the field of a request.
void set_reply_span(task& item, reply_span span);
/// What goes to the reply for a part of the span of `input` that no output has taken.
task gap_in_reply(const task& input, reply_span span);

enum class caller_state : std::uint8_t {
  waits,
  /// It has not read what it has been sent, so no more should be made for now.
  is_behind,
  has_gone,
};

/// How the callers of the latest requests stand. It takes no lock, since a lane that asks may be
/// parked at any instruction.
class caller_states {
 public:
  void set(std::uint64_t request, caller_state state) {
    slots_[request % slots_.size()] = request << 2 | static_cast<std::uint64_t>(state);
  }
  [[nodiscard]] caller_state of(std::uint64_t request) const {
    const std::uint64_t slot = slots_[request % slots_.size()].load(std::memory_order_relaxed);
    return slot >> 2 == request ? static_cast<caller_state>(slot & 3) : caller_state::waits;
  }

 private:
  std::array<std::atomic<std::uint64_t>, 16'384> slots_{};
};

}  // namespace spillway
