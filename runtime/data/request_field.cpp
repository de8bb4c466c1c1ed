#include "runtime/data/request_field.hpp"

#include <nlohmann/json.hpp>

#include "runtime/data/lineage.hpp"

namespace spillway {

std::optional<std::uint64_t> request_number(const task& item) {
  const json& fields = item.fields();
  const auto request = fields.find(request_field);
  if (request == fields.end()) {
    return std::nullopt;
  }
  const auto number = request->find("number");
  return number != request->end() && number->is_number_integer() && request->contains("model")
             ? std::optional(number->get<std::uint64_t>())
             : std::nullopt;
}

task failure_of_request(const task& input, int status, std::string_view cause) {
  json request = input.field(request_field);
  request["status"] = status;
  request["error"] = cause;
  return input.derive().set_field(request_field, std::move(request));
}

std::optional<reply_span> reply_span_of(const task& item) {
  if (!request_number(item)) {
    return std::nullopt;
  }
  const json& request = item.field(request_field);
  const auto span = request.find("span");
  if (span == request.end() || !span->is_array() || span->size() != 2 ||
      !span->front().is_number_integer() || !span->back().is_number_integer()) {
    return std::nullopt;
  }
  return reply_span{span->front(), span->back()};
}

void set_reply_span(task& item, reply_span span) {
  json request = item.field(request_field);
  request["span"] = {span.from, span.to};
  item.set_field(request_field, std::move(request));
}

task gap_in_reply(const task& input, reply_span span) {
  json request = input.field(request_field);
  request["is_gap"] = true;
  task gap = detail::task_access::ancestry_of({input}).front();
  set_reply_span(gap.set_field(request_field, std::move(request)), span);
  return gap;
}

}  // namespace spillway
