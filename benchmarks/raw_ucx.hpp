#pragma once

#include <cstddef>
#include <vector>

namespace spillway::bench {

/// The seconds that each of `count` messages of `bytes` takes from one process to another, by UCX
/// alone. Each process spins on a core of its own, and uses one buffer throughout.
std::vector<double> time_raw_ucx(std::size_t bytes, std::size_t count);

}  // namespace spillway::bench
