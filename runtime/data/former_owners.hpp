#pragma once

#include <atomic>
#include <memory>

namespace spillway::detail {

/// For one who has found by `use_count` that nobody else has `shared`: orders its writes to come
/// after the reads of whoever last let go.
template <class T>
void wait_for_former_owners([[maybe_unused]] const std::shared_ptr<T>& shared) {
  std::atomic_thread_fence(std::memory_order_acquire);
#ifdef __has_feature
#if __has_feature(thread_sanitizer)
  // It knows no fences, but sees the same order in the count's own changes.
  std::shared_ptr<T>(shared).reset();
#endif
#endif
}

}  // namespace spillway::detail
