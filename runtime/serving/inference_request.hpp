#pragma once

#include <string_view>

#include "runtime/serving/link_frame.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway {

/// Of inputs, of outputs, and of parameters.
inline constexpr std::size_t most_request_entries = 1024;
inline constexpr std::size_t most_bytes_elements = std::size_t{1} << 20;

/// The task for a request of the Open Inference Protocol to the model at `position`. Throws
/// std::invalid_argument with the cause, in words for the caller.
task read_request(const served_model& model, std::size_t position, const link_frame& frame,
                  std::string_view body);

}  // namespace spillway
