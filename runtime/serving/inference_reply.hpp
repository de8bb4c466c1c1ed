#pragma once

#include <string>

#include "runtime/serving/link_frame.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway {

struct framed_reply {
  link_frame frame;
  std::string body;
};

/// The protocol's answer for a task that has reached a `reply`, which may be an error.
framed_reply write_reply(const served_model& model, const task& result);

/// The protocol's body for an error.
std::string error_body(std::string_view cause);
std::string cause_in(std::string_view error_body);
framed_reply error_reply(std::uint64_t number, int status, std::string_view cause);

}  // namespace spillway
