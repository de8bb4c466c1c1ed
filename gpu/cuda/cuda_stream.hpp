#pragma once

#include <array>

#include "gpu/backend.hpp"
#include "gpu/cuda/event.hpp"
#include "gpu/cuda/right_of_way.hpp"

namespace spillway::gpu::cuda {

/// What the streams of one device share.
struct card {
  driver calls;
  stream_slot current = nullptr;
  int ordinal = 0;
  int sm_count = 0;
  int burn_blocks_per_sm = 1;
  CUcontext primary = nullptr;
  right_of_way traffic;
};

class cuda_stream final : public stream {
 public:
  /// With kernels of `kernel_time`, the background has left its partitions after 0.5 ms.
  static constexpr std::size_t max_in_flight = 4;
  static constexpr std::chrono::microseconds kernel_time{125};

  /// The context of `place` must be current. `on` must outlive the stream.
  cuda_stream(card& on, confined_stream place);
  ~cuda_stream() override;

  [[nodiscard]] const confined_stream& place() const { return place_; }

  void enter() override;
  void leave() noexcept override;
  [[nodiscard]] cudaStream_t native() const { return place_.handle.get(); }
  [[nodiscard]] void* handle() const override { return native(); }
  [[nodiscard]] int sm_count() const override { return place_.sm_count; }
  void pace() override;
  void finish() override;
  void burn(std::chrono::nanoseconds time) override;
  void upload(std::byte* to, const std::byte* from_host, std::size_t size) override;
  void download(std::byte* to_host, const std::byte* from, std::size_t size) override;
  void copy(std::byte* to, const std::byte* from, std::size_t size) override;
  /// For memory that this device's context can address, wherever it lies.
  void copy_mapped(std::byte* to, const std::byte* from, std::size_t size);

 private:
  /// Pinned memory for one slice of a copy, and the end of its last use.
  struct staging {
    staging();
    owned<void*, cudaFreeHost> memory;
    event used;
  };

  void restore_context() const;
  /// Marks the work so far, and waits until fewer than `max_in_flight` marks are unfinished.
  void bound_in_flight();

  card& card_;
  /// First, so that its context outlives the events and buffers that were made in it.
  confined_stream place_;
  std::array<event, max_in_flight> marks_;
  std::size_t next_mark_ = 0;
  event end_;
  std::array<staging, 2> staging_;
  std::size_t next_staging_ = 0;
  bool has_right_of_way_ = false;
};

}  // namespace spillway::gpu::cuda
