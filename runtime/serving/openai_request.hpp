#pragma once

#include <string_view>

#include "runtime/serving/link_frame.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway {

/// The task for a chat or a text completion, by the model at `position`. Throws unanswerable or
/// std::invalid_argument with the cause, in words for the caller.
task read_openai_request(const served_model& model, std::size_t position, const link_frame& frame,
                         std::string_view body);

}  // namespace spillway
