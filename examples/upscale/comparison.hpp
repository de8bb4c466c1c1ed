#pragma once

#include "picture.hpp"

namespace upscale {

/// Three labelled RGB panels side by side. `input` is half the size of the others, and is shown
/// with each pixel repeated.
picture comparison(const picture& input, const picture& bicubic, const picture& result);

/// Where panel 0, 1 or 2 lies in the comparison of an enlargement of this size.
rectangle panel_area(int panel, int width, int height);

}  // namespace upscale
