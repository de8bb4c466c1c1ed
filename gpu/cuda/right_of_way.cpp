#include "gpu/cuda/right_of_way.hpp"

#include <algorithm>
#include <span>

namespace spillway::gpu::cuda {

void right_of_way::take(const confined_stream& foreground) { add(foreground, 1); }

void right_of_way::release(const confined_stream& foreground) {
  add(foreground, -1);
  released_.notify_all();
}

void right_of_way::give_way(const confined_stream& background) {
  const auto own = std::span(takers_).subspan(background.first, background.count);
  std::unique_lock lock(mutex_);
  released_.wait_for(lock, longest_hold, [&] { return std::ranges::count(own, 0) > 0; });
}

void right_of_way::add(const confined_stream& foreground, int change) {
  const std::scoped_lock lock(mutex_);
  for (int& takers : std::span(takers_).subspan(foreground.first, foreground.count)) {
    takers += change;
  }
}

}  // namespace spillway::gpu::cuda
