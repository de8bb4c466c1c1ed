#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace spillway::gpu {

/// Like `operator new` and `delete`, for the parts of a task. One thread makes those and another
/// frees them, which malloc does under a lock. These hand freed blocks back in bulk, under none.
void* take_block(std::size_t size);
void give_back_block(void* block, std::size_t size) noexcept;

template <class T>
struct block_allocator {
  using value_type = T;

  block_allocator() = default;
  template <class Other>
  explicit(false) block_allocator(const block_allocator<Other>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept {
    give_back_block(block, count * sizeof(T));
  }
  friend bool operator==(block_allocator /*left*/, block_allocator /*right*/) { return true; }
};

template <class T, class... Arguments>
std::shared_ptr<T> make_small(Arguments&&... arguments) {
  return std::allocate_shared<T>(block_allocator<T>(), std::forward<Arguments>(arguments)...);
}

}  // namespace spillway::gpu
