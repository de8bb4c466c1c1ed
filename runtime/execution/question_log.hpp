#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <spillway/question.hpp>

#include "runtime/model/plan.hpp"

namespace spillway {

/// What a step has asked, over all its tries. A later try that asks the same gets the same answer,
/// so that no effect of a question counts twice.
class question_log {
 public:
  /// Who is to get an answer.
  struct listener {
    std::uint64_t deferral = 0;
    /// As `actor_notice::question_number`.
    std::uint64_t number = 0;
  };
  struct entry {
    stage_id stage = 0;
    std::uint64_t digest = 0;
    std::uint64_t ticket = 0;
    std::optional<detail::answer> answer = {};
    /// Unset until the present try has asked it.
    std::optional<listener> asked_by = {};
  };

  /// One of an earlier try that this one has not asked yet, or else null.
  entry* find_unasked(stage_id stage, std::uint64_t digest);
  entry& add(entry added) { return entries_.emplace_back(std::move(added)); }
  entry& with_ticket(std::uint64_t ticket);
  void begin_next_try();

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  /// Gives an output the oldest versions that the answers come from.
  void stamp(task& output) const;

  /// A stage that it has asked has effects.
  bool has_had_effects = false;

 private:
  std::deque<entry> entries_;
};

/// An instance whose deferred steps ask.
class takes_answers {
 public:
  virtual ~takes_answers() = default;
  virtual void hear_answer(std::uint64_t question_number, const detail::answer& given,
                           context& ctx) = 0;
};

}  // namespace spillway
