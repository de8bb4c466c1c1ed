#pragma once

#include <spillway/context.hpp>

#include "tracing.hpp"

namespace frames {

/// The RGB pixels of `seen`, by row, column and channel. They are traced on the calling stage's
/// device, and left there.
spillway::tensor traced(const view& seen, spillway::context& ctx);

}  // namespace frames
