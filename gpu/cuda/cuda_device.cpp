#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <deque>

#include "gpu/cuda/discovery.hpp"
#include "gpu/cuda/errors.hpp"
#include "gpu/cuda/ipc_exchange.hpp"
#include "gpu/cuda/memory_pool.hpp"
#include "gpu/cuda/nvml.hpp"
#include "gpu/cuda/system.hpp"

namespace spillway::gpu::cuda {
namespace {

/// The part of a device's memory that may hold buffers on their way to other processes.
constexpr std::size_t ipc_fraction = 32;

/// CUDA's numbers depend on the environment that a process started CUDA in. UUIDs do not.
std::optional<int> ordinal_of(const driver& calls, const std::string& uuid) {
  for (int ordinal = 0, count = count_devices(); ordinal < count; ++ordinal) {
    if (uuid.ends_with(calls.bare_uuid(ordinal))) {
      return ordinal;
    }
  }
  return std::nullopt;
}

class cuda_device final : public open_device, public std::enable_shared_from_this<cuda_device> {
 public:
  cuda_device(device described, stream_slot current)
      : description_(std::move(described)),
        card_{.current = current, .sm_count = description_.sm_count},
        meter_(nvml_device::find(description_.uuid)) {
    const std::optional<int> ordinal = ordinal_of(card_.calls, description_.uuid);
    if (!ordinal) {
      throw device_error(fmt::format("{} is hidden from this process. Set CUDA_VISIBLE_DEVICES "
                                     "before the program first calls CUDA",
                                     description_.uuid),
                         false);
    }
    card_.ordinal = description_.ordinal = *ordinal;
    card_.primary = card_.calls.primary_context(*ordinal);
    const context_scope scope(card_.calls, card_.primary);
    int sm_threads = 0;
    check(cudaDeviceGetAttribute(&sm_threads, cudaDevAttrMaxThreadsPerMultiProcessor, *ordinal),
          "read the GPU's attributes");
    card_.burn_blocks_per_sm = std::max(sm_threads / burn_block_threads, 1);

    for (confined_stream& place : partition().streams) {
      const auto green = place.green;  // If the stream fails, it must not go while it is current.
      const context_scope own(card_.calls, place.context);
      streams_.emplace_back(card_, std::move(place));
    }
    transfers_.emplace(card_, plain_stream(card_.primary, card_.sm_count, urgency::foreground));
    memory_.emplace(card_, nvlink_peers());
    exchange_.emplace(card_, description_.memory_bytes / ipc_fraction);
  }

  ~cuda_device() override {
    const context_scope scope(card_.calls, card_.primary);
    // Each stream drains as it goes, so they go before the memory that they may be using.
    streams_.clear();
    transfers_.reset();
    exchange_.reset();
    memory_.reset();
  }

  [[nodiscard]] const device& description() const override { return description_; }

  stream& stream_on(std::size_t first, std::size_t count, urgency priority) override {
    for (cuda_stream& candidate : streams_) {
      const confined_stream& place = candidate.place();
      if (place.first == first && place.count == count && place.priority == priority) {
        return candidate;
      }
    }
    throw std::out_of_range(fmt::format("{} partitions from {} on are not among the GPU's {}",
                                        count, first, description_.partitions.size()));
  }

  buffer allocate(std::size_t size) override {
    // An empty buffer has an address too, as on the host.
    std::byte* const data = memory_->allocate(std::max<std::size_t>(size, 1), entered());
    const auto free = [self = shared_from_this()](std::byte* freed) {
      self->memory_->free(freed, self->entered());
    };
    return {{data, free}, size};
  }

  void upload(std::byte* to, const std::byte* from_host, std::size_t size) override {
    transfer([&](cuda_stream& via) {
      via.upload(to, from_host, size);
      via.finish();
    });
  }

  void download(std::byte* to_host, const std::byte* from, std::size_t size) override {
    transfer([&](cuda_stream& via) { via.download(to_host, from, size); });
  }

  std::optional<std::string> export_buffer(const buffer& source, const device& reader) override {
    const auto leads_to_reader = [&](const device_link& link) {
      return link.kind == "NVLink" && link.to == reader.uuid;
    };
    std::optional<std::string> ticket;
    if (reader.uuid == description_.uuid ||
        std::ranges::any_of(description_.links, leads_to_reader)) {
      transfer([&](cuda_stream& via) { ticket = exchange_->send(source, via); });
    }
    return ticket;
  }

  buffer import_buffer(std::string_view ticket, std::size_t size) override {
    buffer target = allocate(size);
    transfer([&](cuda_stream& via) { exchange_->receive(ticket, target, via); });
    return target;
  }

  void open_range(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void close_range() override { nvtxRangePop(); }

  [[nodiscard]] std::optional<double> energy_joules() const override {
    return meter_ ? meter_->energy_joules() : std::nullopt;
  }

 private:
  [[nodiscard]] partitioning partition() const {
    if (description_.sharing == by_time_slices) {
      return undivided(card_.primary, card_.sm_count);
    }
    std::optional<partitioning> divided = divide(card_.calls, card_.ordinal);
    if (!divided || divided->sizes != description_.partitions) {
      throw device_error(fmt::format("GPU {} no longer divides as it did when the run was planned. "
                                     "Check with nvidia-smi that it has memory free",
                                     card_.ordinal),
                         false);
    }
    return std::move(*divided);
  }

  [[nodiscard]] std::vector<int> nvlink_peers() const {
    std::vector<int> peers;
    for (const device_link& link : description_.links) {
      if (const auto peer =
              link.kind == "NVLink" ? ordinal_of(card_.calls, link.to) : std::nullopt) {
        peers.push_back(*peer);
      }
    }
    return peers;
  }

  /// The calling thread's stream, if it is one of this device's.
  cuda_stream* entered() {
    const stream* const current = card_.current();
    const auto found =
        std::ranges::find_if(streams_, [&](const stream& own) { return &own == current; });
    return found == streams_.end() ? nullptr : &*found;
  }

  /// Within a step this uses the step's stream, on which the buffer may still be being allocated.
  void transfer(const auto& work) {
    if (cuda_stream* const own = entered()) {
      work(*own);
      return;
    }
    const std::scoped_lock lock(transferring_);
    const context_scope scope(card_.calls, card_.primary);
    cudaGetLastError();  // It belongs to whatever the thread did before.
    work(*transfers_);
  }

  device description_;
  card card_;
  std::optional<nvml_device> meter_;
  std::deque<cuda_stream> streams_;
  std::mutex transferring_;
  // These three are made and destroyed with the primary context current.
  std::optional<cuda_stream> transfers_;
  std::optional<memory_pool> memory_;
  std::optional<ipc_exchange> exchange_;
};

std::shared_ptr<open_device> open_cuda(const device& described, stream_slot current) {
  count_devices();  // The first call to CUDA, and the one that can say why there is no GPU.
  return std::make_shared<cuda_device>(described, current);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const backend spillway_cuda_backend_1{survey, open_cuda};

}  // namespace spillway::gpu::cuda
