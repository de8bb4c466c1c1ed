#pragma once

#include <cstddef>

// What this machine can do with no runtime in the way. Each runs in processes of its own, because
// the peak memory of a command counts from that of the process that starts it.
namespace spillway::bench {

/// Messages of 64 bytes a second through a chain of four CAF actors.
double bare_actor_rate(std::size_t messages);

/// The median time that `memcpy` takes between the same two buffers.
double memcpy_seconds(std::size_t bytes);

/// The median time of a message from one process to another, by UCX alone. Each process spins on a
/// core of its own, and uses one buffer throughout.
double raw_ucx_seconds(std::size_t bytes);

}  // namespace spillway::bench
