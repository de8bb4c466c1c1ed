#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "gpu/buffer.hpp"

namespace spillway::gpu {

/// Memory that another process knows of too.
class shared_block {
 public:
  shared_block() = default;
  shared_block(const shared_block&) = delete;
  shared_block& operator=(const shared_block&) = delete;
  virtual ~shared_block() = default;

  /// The other process may be reading it, so whoever wants to write takes a copy.
  std::atomic<bool> frozen = false;
};

/// The deleter of a pointer into a shared block, by which the block is found again.
struct block_owner {
  std::shared_ptr<shared_block> block;
  void operator()(std::byte* /*first*/) { block.reset(); }
};

/// Null if `data` does not point into a `Block`.
template <class Block = shared_block>
std::shared_ptr<Block> block_of(const std::shared_ptr<std::byte>& data) {
  const block_owner* const owner = std::get_deleter<block_owner>(data);
  return owner != nullptr ? std::dynamic_pointer_cast<Block>(owner->block) : nullptr;
}

/// Below this, a copy costs less than a mapping.
inline constexpr std::size_t mapped_from = std::size_t{128} << 10;

/// While it lives, the calling thread's `allocate_host` asks `source` first for `mapped_from`
/// bytes or more. The source declines with a null pointer. A null source restores the default.
class block_source_scope {
 public:
  using block_source = std::function<std::shared_ptr<std::byte>(std::size_t)>;

  explicit block_source_scope(const block_source* source)
      : outer_(std::exchange(current(), source)) {}
  block_source_scope(const block_source_scope&) = delete;
  block_source_scope& operator=(const block_source_scope&) = delete;
  ~block_source_scope() { current() = outer_; }

  static const block_source*& current();

 private:
  const block_source* outer_;
};

}  // namespace spillway::gpu
