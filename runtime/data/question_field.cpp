#include "runtime/data/question_field.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <spillway/question.hpp>
#include <stdexcept>

#include "runtime/data/request_field.hpp"

namespace spillway {

bool is_question(const task& item) { return item.fields().contains(question_field); }

void set_asker(task& asked, const return_address& asker, std::optional<std::uint64_t> request) {
  // A key's name need not be UTF-8.
  const json key = json::binary({asker.key_name.begin(), asker.key_name.end()});
  json field{{"to", {asker.rank, asker.stage, asker.device, asker.instance, key, asker.ticket}}};
  if (request) {
    field["request"] = *request;
  }
  asked.set_field(question_field, std::move(field));
}

void forget_asker(task& asked) { asked.set_field(question_field, json::object()); }

std::optional<return_address> asker_of(const task& item) {
  if (!is_question(item) || !item.field(question_field).contains("to")) {
    return std::nullopt;
  }
  const json& to = item.field(question_field).at("to");
  const json::binary_t& key = to.at(4).get_binary();
  return return_address{to.at(0), to.at(1), to.at(2), to.at(3), {key.begin(), key.end()}, to.at(5)};
}

std::optional<std::uint64_t> request_behind(const task& item) {
  if (!is_question(item)) {
    return request_number(item);
  }
  const json& field = item.field(question_field);
  const auto request = field.find("request");
  return request != field.end() && request->is_number_integer()
             ? std::optional(request->get<std::uint64_t>())
             : std::nullopt;
}

namespace detail {

void unwrap(answer&& given, const std::string& /*stage*/, batch& to) {
  if (given.failure && given.blames_input) {
    throw std::invalid_argument(*given.failure);
  }
  if (given.failure) {
    throw std::runtime_error(*given.failure);
  }
  to = std::move(given.outputs);
}

void unwrap(answer&& given, const std::string& stage, task& to) {
  batch all;
  unwrap(std::move(given), stage, all);
  if (all.size() > 1) {
    throw std::logic_error(fmt::format(
        R"(stage "{}" has answered with {} tasks. Use ask_all() to get them.)", stage, all.size()));
  }
  to = all.empty() ? task() : std::move(all.front());
}

}  // namespace detail
}  // namespace spillway
