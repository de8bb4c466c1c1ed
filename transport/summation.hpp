#pragma once

#include <cstddef>

namespace spillway::transport {

/// What can be added. Integers wrap around, so their sign makes no difference.
enum class summand { int8, int16, int32, int64, float16, bfloat16, float32, float64 };

/// Sets `bytes` of `sum` to `left` + `right`, element by element. `sum` may be either of them.
/// So may `copy`, which if given gets the sum too, in the same pass over memory.
void add(summand type, std::byte* sum, const std::byte* left, const std::byte* right,
         std::size_t bytes, std::byte* copy = nullptr);

}  // namespace spillway::transport
