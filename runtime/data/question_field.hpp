#pragma once

#include <cstdint>
#include <optional>
#include <spillway/task.hpp>
#include <string>

namespace spillway {

/// The field of a task that one stage has asked another. Journals keep the name.
inline constexpr const char* question_field = "(asked)";

/// The instance that is to get an answer, and which of its questions that is for.
struct return_address {
  int rank = 0;
  std::size_t stage = 0;
  std::size_t device = 0;
  std::size_t instance = 0;
  std::string key_name;
  std::uint64_t ticket = 0;
};

bool is_question(const task& item);
/// `request` is the number of the one that the asker serves, if any.
void set_asker(task& asked, const return_address& asker, std::optional<std::uint64_t> request);
/// It stays a question, whose answer goes nowhere.
void forget_asker(task& asked);
std::optional<return_address> asker_of(const task& item);

/// The request that a task is part of, or that it was asked for.
std::optional<std::uint64_t> request_behind(const task& item);

}  // namespace spillway
