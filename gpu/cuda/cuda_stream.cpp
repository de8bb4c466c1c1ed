#include "gpu/cuda/cuda_stream.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "gpu/cuda/errors.hpp"
#include "gpu/cuda/system.hpp"

namespace spillway::gpu::cuda {
namespace {

using namespace std::chrono_literals;

// Priority does not apply to copies, so each slice takes no longer than a kernel of `burn`.
constexpr std::size_t host_slice = std::size_t{1} << 20;
constexpr std::size_t device_slice = std::size_t{16} << 20;

/// A sleep costs about this much, so a shorter wait is better spent polling.
constexpr auto worth_spinning = 60us;

/// The error that the thread's launches have left, if any. A refused allocation is the business
/// of the stage or library that asked, which may well have gone on without it.
cudaError_t launch_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaErrorNotReady || error == cudaErrorMemoryAllocation ? cudaSuccess : error;
}

}  // namespace

cuda_stream::staging::staging() {
  void* made = nullptr;
  check(cudaHostAlloc(&made, host_slice, cudaHostAllocPortable), "pin host memory");
  memory.reset(made);
}

cuda_stream::cuda_stream(card& on, confined_stream place) : card_(on), place_(std::move(place)) {
  // A kernel is loaded at its first launch, which should not be a task's.
  check(launch_burn(native(), 1, 0), "launch a kernel");
  finish();
}

cuda_stream::~cuda_stream() { cudaStreamSynchronize(native()); }

void cuda_stream::restore_context() const {
  check(card_.calls.set_context(place_.context), "enter a partition of the GPU");
}

void cuda_stream::enter() {
  restore_context();
  cudaGetLastError();  // It belongs to an earlier step.
  card_.current() = this;
  if (place_.priority == urgency::foreground && !std::exchange(has_right_of_way_, true)) {
    card_.traffic.take(place_);
  }
}

void cuda_stream::leave() noexcept {
  if (std::exchange(has_right_of_way_, false)) {
    card_.traffic.release(place_);
  }
  card_.current() = nullptr;
  // A green context may be current on only one thread.
  card_.calls.set_context(card_.primary);
}

void cuda_stream::bound_in_flight() {
  marks_[next_mark_].record(native());
  next_mark_ = (next_mark_ + 1) % marks_.size();
  marks_[next_mark_].wait();
}

void cuda_stream::pace() {
  restore_context();
  check(launch_error(), "launch a kernel");
  if (place_.priority == urgency::background) {
    bound_in_flight();
    card_.traffic.give_way(place_);
  }
}

void cuda_stream::finish() {
  restore_context();
  const cudaError_t launched = launch_error();
  end_.record(native());
  end_.wait(worth_spinning);
  check(launched, "launch a kernel");
}

void cuda_stream::burn(std::chrono::nanoseconds time) {
  // Priority acts only as blocks end, so each kernel is several waves of shorter blocks.
  constexpr int waves = 5;
  // A full launch queue would make the driver spin.
  constexpr int foreground_launches_per_mark = 32;

  restore_context();
  const std::chrono::nanoseconds own_time = time * card_.sm_count / place_.sm_count;
  const std::int64_t kernels = (own_time + kernel_time - 1ns) / kernel_time;
  for (std::int64_t launched = 1; launched <= kernels; ++launched) {
    check(launch_burn(native(), place_.sm_count * card_.burn_blocks_per_sm * waves,
                      own_time.count() / kernels / waves),
          "launch a kernel");
    if (place_.priority == urgency::background) {
      pace();
    } else if (launched % foreground_launches_per_mark == 0) {
      bound_in_flight();
    }
  }
}

void cuda_stream::upload(std::byte* to, const std::byte* from_host, std::size_t size) {
  restore_context();
  for (std::size_t done = 0; done < size; done += host_slice) {
    const std::size_t length = std::min(host_slice, size - done);
    staging& slot = staging_[next_staging_++ % staging_.size()];
    slot.used.wait(worth_spinning);
    std::memcpy(slot.memory.get(), from_host + done, length);
    check(cudaMemcpyAsync(to + done, slot.memory.get(), length, cudaMemcpyHostToDevice, native()),
          "copy to the GPU");
    slot.used.record(native());
    pace();
  }
}

void cuda_stream::download(std::byte* to_host, const std::byte* from, std::size_t size) {
  restore_context();
  const auto slot_for = [&](std::size_t offset) -> staging& {
    return staging_[offset / host_slice % staging_.size()];
  };
  const auto request = [&](std::size_t offset) {
    if (offset < size) {
      check(cudaMemcpyAsync(slot_for(offset).memory.get(), from + offset,
                            std::min(host_slice, size - offset), cudaMemcpyDeviceToHost, native()),
            "copy from the GPU");
      slot_for(offset).used.record(native());
      pace();
    }
  };
  request(0);
  for (std::size_t done = 0; done < size; done += host_slice) {
    request(done + host_slice);  // It crosses the bus while this slice is read out.
    slot_for(done).used.wait(worth_spinning);
    std::memcpy(to_host + done, slot_for(done).memory.get(), std::min(host_slice, size - done));
  }
}

void cuda_stream::copy_mapped(std::byte* to, const std::byte* from, std::size_t size) {
  restore_context();
  for (std::size_t done = 0; done < size; done += device_slice) {
    check(cudaMemcpyAsync(to + done, from + done, std::min(device_slice, size - done),
                          cudaMemcpyDeviceToDevice, native()),
          "copy within the GPU");
    pace();
  }
}

void cuda_stream::copy(std::byte* to, const std::byte* from, std::size_t size) {
  if (size == 0) {
    return;
  }
  restore_context();
  cudaPointerAttributes source{};
  check(cudaPointerGetAttributes(&source, from), "find the source of a copy");
  if (source.device == card_.ordinal) {
    copy_mapped(to, from, size);
    return;
  }
  // Another GPU's pool need not be mapped here, so the driver is told whose it is.
  for (std::size_t done = 0; done < size; done += device_slice) {
    check(cudaMemcpyPeerAsync(to + done, card_.ordinal, from + done, source.device,
                              std::min(device_slice, size - done), native()),
          "copy between GPUs");
    pace();
  }
  // The source will be freed on its own GPU, in no order with this stream.
  finish();
}

}  // namespace spillway::gpu::cuda
