#pragma once

// Include this before Cap'n Proto. Its 0.9 releases count on C++20 reversing a comparison that
// Clang, and so clang-tidy, does not reverse.
#include <capnp/common.h>
#include <kj/string.h>

#if defined(__clang__) && CAPNP_VERSION < 10000
namespace kj {
inline bool operator==(const char* first, const StringPtr& second) {
  return second == StringPtr(first);
}
}  // namespace kj
#endif
