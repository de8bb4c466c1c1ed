#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway::test {

using fuzz_input = std::vector<std::uint8_t>;

/// How many messages got how far.
struct fuzz_outcome {
  int assembled = 0;
  int decoded = 0;
  int applied = 0;
};

/// Gives a new node these bytes as what its peer has sent, up to the first message that it refuses.
/// The first byte chooses the node, and whether the handshake is still to come. Pieces follow, each
/// after two bytes that give its size.
fuzz_outcome feed_to_node(std::span<const std::uint8_t> input);

/// Inputs that a node accepts, with every kind of message among them.
std::vector<fuzz_input> fuzz_seeds();

}  // namespace spillway::test
