#include "stages.hpp"

SPILLWAY_PLUGIN(stages) {
  upscale::add_photos(stages);
  upscale::add_training(stages);
  upscale::add_serving(stages);
  upscale::add_quality(stages);
}
