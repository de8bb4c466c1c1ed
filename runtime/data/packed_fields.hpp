#pragma once

#include <cstdint>
#include <span>
#include <spillway/task.hpp>
#include <vector>

namespace spillway {

/// A task's fields as MessagePack, which keeps bytes, NaNs and text in any encoding as they are.
std::vector<std::uint8_t> pack_fields(const task& of);

/// A task with these fields. Throws std::runtime_error if they are damaged or nest too deep.
task unpack_fields(std::span<const std::uint8_t> packed);

}  // namespace spillway
