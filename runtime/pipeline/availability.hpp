#pragma once

#include <string_view>

#include "runtime/pipeline/setting.hpp"

namespace spillway {

/// Refuses what the pipeline file's format reserves but this version cannot do. `table` is a
/// stage's or the pipeline's, and `owner` begins the message.
void refuse_unavailable(const setting& table, std::string_view owner);

}  // namespace spillway
