#pragma once

#include <optional>
#include <spillway/task.hpp>
#include <string>

namespace spillway {

namespace detail {

struct question {
  std::string stage;
  task asked;
};

/// What a stage has emitted for a question, or why it has failed on it.
struct answer {
  batch outputs = {};
  std::optional<std::string> failure = {};
  /// It has said that the question was wrong.
  bool blames_input = false;
};

/// These throw for a failure, and the first also for more than one output.
void unwrap(answer&& given, const std::string& stage, task& to);
void unwrap(answer&& given, const std::string& stage, batch& to);
inline void unwrap(answer&& given, const std::string& /*stage*/, answer& to) {
  to = std::move(given);
}

}  // namespace detail

/// What `context::ask` returns. Nothing is sent until it is given to `co_await`.
template <class Answer>
struct [[nodiscard]] question {
  detail::question content;
};

}  // namespace spillway
