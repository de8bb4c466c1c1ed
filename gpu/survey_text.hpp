#pragma once

#include <optional>
#include <string>

#include "gpu/device.hpp"

namespace spillway::gpu {

/// A survey on its way from the helper process that made it.
std::string to_text(gpu_survey survey);
/// Nothing if the text is cut short.
std::optional<gpu_survey> survey_from_text(const std::string& text);

}  // namespace spillway::gpu
