#include "gpu/host/small_blocks.hpp"

#include <array>
#include <atomic>
#include <new>

namespace spillway::gpu {
namespace {

constexpr std::size_t size_step = 32;
#ifdef SPILLWAY_CHECKS_ADDRESSES
// A block that is used again would hide a use after its release.
constexpr std::size_t largest_kept = 0;
#else
constexpr std::size_t largest_kept = 512;
#endif
constexpr std::size_t sizes = largest_kept / size_step + 1;

/// Free blocks of one size.
struct tray {
  tray() = default;
  tray(const tray&) = delete;
  tray& operator=(const tray&) = delete;
  ~tray() {
    while (count > 0) {
      ::operator delete(blocks[--count]);
    }
  }

  std::size_t count = 0;
  std::array<void*, 63> blocks;
};

/// Full trays, for any thread. What finds no place here goes back to malloc.
class shelf {
 public:
  std::unique_ptr<tray> take() {
    for (std::atomic<tray*>& place : places_) {
      if (place.load(std::memory_order_relaxed) != nullptr) {
        if (tray* const found = place.exchange(nullptr)) {
          return std::unique_ptr<tray>(found);
        }
      }
    }
    return nullptr;
  }

  void put(std::unique_ptr<tray> full) {
    for (std::atomic<tray*>& place : places_) {
      if (place.load(std::memory_order_relaxed) == nullptr) {
        full.reset(place.exchange(full.release()));
        return;
      }
    }
  }

 private:
  std::array<std::atomic<tray*>, 32> places_{};
};

constinit std::array<shelf, sizes> shelves;

/// A task may be freed after its thread's trays have been.
constinit thread_local bool thread_is_ending = false;

struct own_trays : std::array<std::unique_ptr<tray>, sizes> {
  ~own_trays() { thread_is_ending = true; }
};
thread_local own_trays trays;

std::size_t steps_in(std::size_t size) { return (size + size_step - 1) / size_step; }

}  // namespace

void* take_block(std::size_t size) {
  if (size > largest_kept) {
    return ::operator new(size);
  }
  const std::size_t steps = steps_in(size);
  if (!thread_is_ending) {
    std::unique_ptr<tray>& own = trays[steps];
    if (!own || own->count == 0) {
      if (std::unique_ptr<tray> full = shelves[steps].take()) {
        own = std::move(full);
      }
    }
    if (own && own->count > 0) {
      if (own->count > 1) {
        __builtin_prefetch(own->blocks[own->count - 2], 1);
      }
      return own->blocks[--own->count];
    }
  }
  return ::operator new(steps * size_step);
}

void give_back_block(void* block, std::size_t size) noexcept {
  if (size <= largest_kept && !thread_is_ending) {
    std::unique_ptr<tray>& own = trays[steps_in(size)];
    if (own && own->count == own->blocks.size()) {
      shelves[steps_in(size)].put(std::exchange(own, nullptr));
    }
    if (!own) {
      own.reset(new (std::nothrow) tray);
    }
    if (own) {
      own->blocks[own->count++] = block;
      return;
    }
  }
  ::operator delete(block);
}

}  // namespace spillway::gpu
