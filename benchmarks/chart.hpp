#pragma once

#include <string>
#include <vector>

#include "benchmarks/results.hpp"

namespace spillway::bench {

/// An SVG picture, with a chart for each title among `bars`. Scales are linear and begin at zero.
std::string draw_bars(const std::vector<row>& bars);

}  // namespace spillway::bench
