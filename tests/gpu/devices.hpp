#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <string>

#include "gpu/open_device.hpp"
#include "tests/support/stand_in_gpus.hpp"

#define SKIP_WITHOUT_STAND_IN()                      \
  if (!spillway::test::stand_in_gpus::available()) { \
    GTEST_SKIP() << "the stand-in is not built";     \
  }

namespace spillway::test {

inline constexpr std::size_t mib = std::size_t{1} << 20;

using bytes = std::vector<std::byte>;

/// Its period is prime, so a slice in the wrong place shows.
inline bytes pattern(std::size_t size) {
  constexpr std::size_t period = 251;
  bytes made(size);
  for (std::size_t at = 0; at < std::min(size, period); ++at) {
    made[at] = static_cast<std::byte>(at + size);
  }
  for (std::size_t done = period; done < size; done *= 2) {
    std::memcpy(made.data() + done, made.data(), std::min(done, size - done));
  }
  return made;
}

inline gpu::buffer filled(gpu::open_device& device, const bytes& values) {
  gpu::buffer made = device.allocate(values.size());
  device.upload(made.data.get(), values.data(), values.size());
  return made;
}

inline bytes contents(gpu::open_device& device, const gpu::buffer& held) {
  bytes values(held.size);
  device.download(values.data(), held.data.get(), held.size);
  return values;
}

/// Uses a stream as a lane does for one step.
class step {
 public:
  explicit step(gpu::stream& lane) : lane_(lane) { lane_.enter(); }
  step(const step&) = delete;
  step& operator=(const step&) = delete;
  ~step() {
    EXPECT_NO_THROW(lane_.finish());
    lane_.leave();
  }

  gpu::stream* operator->() const { return &lane_; }

 private:
  gpu::stream& lane_;
};

}  // namespace spillway::test
