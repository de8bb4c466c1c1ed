#include "deploy/restart_budget.hpp"

#include <fmt/format.h>

#include <utility>

namespace spillway::deploy {

std::optional<std::string> restart_budget::spend_on_tasks(std::uint64_t committed) {
  constexpr int most_without_commit = 100;
  if (std::exchange(committed_, committed) != committed) {
    since_commit_ = 0;
  }
  if (++since_commit_ <= most_without_commit) {
    return std::nullopt;
  }
  return fmt::format("the nodes have been started again {} times with nothing new committed",
                     most_without_commit);
}

std::optional<std::string> restart_budget::spend_unexplained(clock::time_point now) {
  constexpr std::size_t most_in_window = 5;
  constexpr std::chrono::minutes window{10};
  std::erase_if(unexplained_, [&](clock::time_point then) { return now - then > window; });
  unexplained_.push_back(now);
  if (unexplained_.size() <= most_in_window) {
    return std::nullopt;
  }
  return fmt::format("the nodes have been started again {} times within {} minutes", most_in_window,
                     window.count());
}

}  // namespace spillway::deploy
