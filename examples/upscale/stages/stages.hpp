#pragma once

#include <filesystem>
#include <spillway/plugin.hpp>
#include <string>

#include "stage_kit/stage_kit.hpp"

namespace upscale {

void add_photos(spillway::registry& stages);
void add_training(spillway::registry& stages);
void add_serving(spillway::registry& stages);
void add_quality(spillway::registry& stages);

/// Where `photos` leaves a photo for the stages that follow its catalogue. Reading it again from
/// there keeps memory bounded, however many photos there are.
inline std::filesystem::path original_path(const context& ctx, const std::string& name) {
  return ctx.output_path(std::filesystem::path("originals") / (name + ".png"));
}

}  // namespace upscale
