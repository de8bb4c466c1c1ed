#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

#include "gpu/host/shared_block.hpp"
#include "gpu/host/small_blocks.hpp"

namespace spillway::gpu {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;

/// Recently freed mappings, which spare the next tensor of that size its page faults. It is passed
/// over when busy, because its holder may be parked.
class mapping_cache {
 public:
  std::byte* take(std::size_t size) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      return nullptr;
    }
    // The last to be freed is the likeliest to be still in the processor's cache.
    const auto found =
        std::ranges::find(mappings_.rbegin(), mappings_.rend(), size, &mapping::size);
    if (found == mappings_.rend()) {
      return nullptr;
    }
    std::byte* const data = found->data;
    bytes_ -= size;
    mappings_.erase(std::next(found).base());
    return data;
  }

  void release(std::byte* data, std::size_t size) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || size > capacity) {
      munmap(data, size);
      return;
    }
    while (bytes_ + size > capacity) {
      munmap(mappings_.front().data, mappings_.front().size);
      bytes_ -= mappings_.front().size;
      mappings_.erase(mappings_.begin());
    }
    mappings_.push_back({data, size});
    bytes_ += size;
  }

 private:
  struct mapping {
    std::byte* data;
    std::size_t size;
  };
  static constexpr std::size_t capacity = std::size_t{32} << 20;

  std::mutex mutex_;
  std::vector<mapping> mappings_;
  std::size_t bytes_ = 0;
};

std::byte* map(std::size_t size) {
  void* const data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw std::bad_alloc();
  }
  if (size >= huge_page) {
    madvise(data, size, MADV_HUGEPAGE);
  }
  return static_cast<std::byte*>(data);
}

}  // namespace

const block_source_scope::block_source*& block_source_scope::current() {
  thread_local const block_source* current = nullptr;
  return current;
}

// Large blocks bypass malloc, whose per-thread arenas would each keep a full queue's worth.
buffer allocate_host(std::size_t size) {
  if (size < mapped_from) {
    const std::size_t units = size / sizeof(std::max_align_t) + 1;
    const auto block = std::allocate_shared_for_overwrite<std::max_align_t[]>(
        block_allocator<std::max_align_t>(), units);
    return {{block, reinterpret_cast<std::byte*>(block.get())}, size};
  }
  if (const auto* const source = block_source_scope::current()) {
    if (std::shared_ptr<std::byte> shared = (*source)(size)) {
      return {std::move(shared), size};
    }
  }
  // Never destroyed: a tensor may outlive every static object.
  static auto* const cache = new mapping_cache;
  std::byte* const reused = cache->take(size);
  return {{reused != nullptr ? reused : map(size),
           [size](std::byte* data) { cache->release(data, size); }},
          size};
}

}  // namespace spillway::gpu
