// A device address points at pages that the host may not touch. The bytes are kept elsewhere.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/gpu/stand_in/machine.hpp"

using namespace spillway::stand_in;

// NOLINTNEXTLINE(readability-identifier-naming)
struct CUmemPoolHandle_st {
  gpu* device = nullptr;
  int allocations = 0;
};

namespace {

using pages = std::shared_ptr<std::byte>;

/// `file` is -1 for pages of this process alone.
pages map(std::size_t size, int protection, int file = -1) {
  const int kind = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void* const data = mmap(nullptr, size, protection, kind, file, 0);
  require(data != MAP_FAILED, "the stand-in can map its memory");
  return {static_cast<std::byte*>(data), [size](std::byte* start) { munmap(start, size); }};
}

struct last_use {
  std::uint64_t read = 0;
  std::uint64_t write = 0;
  std::uint64_t download = 0;
  /// Another stream has written during that download.
  std::shared_ptr<bool> is_torn;
};

struct allocation {
  /// Work on `stream` must not race with any that the host has not seen finish on another.
  void touch(cudaStream_t stream, bool writes) {
    for (const auto& [other, use] : uses) {
      const std::uint64_t conflict = writes ? std::max(use.read, use.write) : use.write;
      require(shared || other == stream || conflict <= other->completed,
              "another stream touches a buffer only after its work has finished");
      if (writes && !shared && other != stream && use.download > other->completed) {
        *use.is_torn = true;
      }
    }
    (writes ? uses[stream].write : uses[stream].read) = stream->submitted + 1;
  }

  /// A download may race with a write, as when a model is wanted while it is being moved out. What
  /// it brings is then rubbish, and the answer turns true.
  std::shared_ptr<bool> begin_download(cudaStream_t stream) {
    last_use& own = uses[stream];
    if (own.download <= stream->completed) {
      own.is_torn = std::make_shared<bool>();
    }
    own.download = stream->submitted + 1;
    for (const auto& [other, use] : uses) {
      *own.is_torn |= !shared && other != stream && use.write > other->completed;
    }
    return own.is_torn;
  }

  /// Null for pinned host memory.
  gpu* device = nullptr;
  std::size_t size = 0;
  pages addresses;
  pages bytes;
  cudaMemPool_t pool = nullptr;
  /// What holds the bytes of cudaMalloc's memory, so that another process can map them.
  int file = -1;
  /// Its users order themselves, by what they read in it.
  bool shared = false;
  std::map<cudaStream_t, last_use> uses;
};

struct ipc_handle {
  pid_t process;
  int file;
  std::size_t size;
};

std::map<const std::byte*, allocation, std::greater<>>& allocations() {
  static auto* const all = new std::map<const std::byte*, allocation, std::greater<>>;
  return *all;
}

allocation* find(const void* address, std::size_t size) {
  const auto* const start = static_cast<const std::byte*>(address);
  const auto below = allocations().lower_bound(start);
  return below != allocations().end() && start + size <= below->first + below->second.size
             ? &below->second
             : nullptr;
}

allocation& add(void** address, allocation made) {
  *address = made.addresses.get();
  return allocations()[made.addresses.get()] = std::move(made);
}

allocation remove(void* address) {
  auto found = allocations().extract(static_cast<const std::byte*>(address));
  require(!found.empty(), "only what is allocated is freed");
  return std::move(found.mapped());
}

bool charge(machine& host, gpu& device, std::size_t size) {
  if (size > device.memory_bytes() - device.used_bytes) {
    return false;
  }
  device.used_bytes += size;
  host.tallies["device bytes"] += static_cast<long>(size);
  return true;
}

void refund(machine& host, const allocation& freed) {
  freed.device->used_bytes -= freed.size;
  host.tallies["device bytes"] -= static_cast<long>(freed.size);
}

allocation device_memory(gpu* device, std::size_t size, int file = -1) {
  return {.device = device,
          .size = size,
          .addresses = map(size, PROT_NONE),
          .bytes = map(size, PROT_READ | PROT_WRITE, file),
          .file = file};
}

/// `allowed` judges the two ends.
cudaError_t copy(const char* name, void* to, const void* from, std::size_t size,
                 cudaStream_t stream, const auto& allowed) {
  return call(name, [&](machine& host) {
    allocation* const target = find(to, size);
    allocation* const source = find(from, size);
    require(target != nullptr && source != nullptr,
            "a copy stays within device memory or pinned memory that is allocated");
    require(allowed(host, *target, *source), "a copy's ends are where the call says they are");
    target->touch(&usable(stream), true);
    std::shared_ptr<bool> is_torn;
    if (target->device == nullptr) {
      is_torn = source->begin_download(stream);
    } else {
      source->touch(stream, false);
    }
    const auto bytes_at = [](const allocation& within, const void* address) {
      const auto offset = static_cast<const std::byte*>(address) - within.addresses.get();
      return pages(within.bytes, within.bytes.get() + offset);
    };
    stream->submit(std::chrono::microseconds(10),
                   [into = bytes_at(*target, to), out_of = bytes_at(*source, from), size, is_torn] {
                     if (is_torn && *is_torn) {
                       std::memset(into.get(), 0x5a, size);
                     } else {
                       std::memcpy(into.get(), out_of.get(), size);
                     }
                   });
    host.tallies["largest copy"] = std::max<long>(host.tallies["largest copy"], size);
    return cudaSuccess;
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
cudaError_t cudaHostAlloc(void** address, std::size_t size, unsigned /*flags*/) {
  return call(__func__, [&](machine& host) {
    const pages pinned = map(size, PROT_READ | PROT_WRITE);
    add(address, {.size = size, .addresses = pinned, .bytes = pinned});
    ++host.tallies["live handles"];
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* address) {
  return release([&](machine& host) {
    for (const auto& [stream, use] : remove(address).uses) {
      require(std::max(use.read, use.write) <= stream->completed,
              "a stream is drained before its pinned memory is freed");
    }
    --host.tallies["live handles"];
  });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return call(__func__, [&](machine& host) {
    require(properties->allocType == cudaMemAllocationTypePinned &&
                properties->location.type == cudaMemLocationTypeDevice,
            "a pool is pinned on a device");
    gpu& device = host.at(properties->location.id);
    if (device.has("no_pools")) {
      return cudaErrorNotSupported;
    }
    *pool = host.keep(CUmemPoolHandle_st{&device});
    ++host.tallies["live handles"];
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  return release([&](machine& host) {
    require(pool->allocations == 0, "buffers are freed before their pool");
    --host.tallies["live handles"];
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return call(__func__, [](machine&) { return cudaSuccess; });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, std::size_t /*kept*/) {
  return call(__func__, [](machine&) { return cudaSuccess; });
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t /*pool*/, const cudaMemAccessDesc* access,
                                 std::size_t /*count*/) {
  return call(__func__, [&](machine& host) {
    return host.at(access->location.id).has("nvlink") ? cudaSuccess : cudaErrorInvalidDevice;
  });
}

cudaError_t cudaMallocFromPoolAsync(void** address, std::size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  return call(__func__, [&](machine& host) {
    require(usable(stream).context->device == pool->device, "a pool serves its own device");
    if (!charge(host, *pool->device, size)) {
      return cudaErrorMemoryAllocation;
    }
    allocation& made = add(address, device_memory(pool->device, size));
    // So that no caller can count on zeros.
    std::memset(made.bytes.get(), 0xa5, std::min<std::size_t>(size, 4096));
    made.pool = pool;
    ++pool->allocations;
    made.touch(stream, true);
    stream->submit({});
    return cudaSuccess;
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return release([&](machine& host) {
    allocation freed = remove(address);
    if (host.sticky == cudaSuccess) {
      freed.touch(&usable(stream), true);
      for (const auto& [other, use] : freed.uses) {
        require(other == stream || use.download <= other->completed,
                "a buffer is freed only after other streams have downloaded it");
      }
    }
    --freed.pool->allocations;
    refund(host, freed);
  });
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  return call(__func__, [&](machine& host) {
    require(current_context() != nullptr, "memory is allocated with a context current");
    if (!charge(host, *current_context()->device, size)) {
      return cudaErrorMemoryAllocation;
    }
    const int file = memfd_create("stand-in GPU", MFD_CLOEXEC);
    require(ftruncate(file, static_cast<off_t>(size)) == 0, "the stand-in can make its memory");
    const allocation& made = add(address, device_memory(current_context()->device, size, file));
    std::memset(made.bytes.get(), 0xa5, std::min<std::size_t>(size, 4096));
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* address) {
  return release([&](machine& host) {
    const allocation freed = remove(address);
    require(!freed.shared, "memory that another process may have mapped is not freed");
    close(freed.file);
    refund(host, freed);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return call(__func__, [&](machine& host) {
    const allocation* const found = find(address, 1);
    require(found != nullptr && found->device != nullptr, "a device address is allocated");
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = std::ranges::find(host.visible, found->device) - host.visible.begin();
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(__func__, to, from, size, stream,
              [&](machine&, const allocation& target, const allocation& source) {
                const auto lies = [&](const allocation& end, bool on_host) {
                  return on_host ? end.device == nullptr
                                 : end.shared || end.device == stream->context->device;
                };
                return lies(target, kind == cudaMemcpyDeviceToHost) &&
                       lies(source, kind == cudaMemcpyHostToDevice);
              });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t size, cudaStream_t stream) {
  return copy(__func__, to, from, size, stream,
              [&](machine& host, const allocation& target, const allocation& source) {
                ++host.tallies["peer copies"];
                return target.device == &host.at(to_device) &&
                       source.device == &host.at(from_device);
              });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  return call(__func__, [&](machine&) {
    allocation* const found = find(address, 1);
    require(found != nullptr && found->file >= 0, "only cudaMalloc's memory has an IPC handle");
    if (found->device->has("no_ipc")) {
      return cudaErrorNotSupported;
    }
    found->shared = true;
    const ipc_handle fields{getpid(), found->file, found->size};
    std::memcpy(handle->reserved, &fields, sizeof fields);
    return cudaSuccess;
  });
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned flags) {
  return call(__func__, [&](machine& host) {
    ipc_handle fields{};
    std::memcpy(&fields, handle.reserved, sizeof fields);
    require(flags == cudaIpcMemLazyEnablePeerAccess, "cudaIpcMemLazyEnablePeerAccess is mandatory");
    require(fields.process != getpid(), "a process does not open its own IPC handle");
    require(current_context() != nullptr && !current_context()->green,
            "one context of a device opens IPC handles");
    const std::string path =
        "/proc/" + std::to_string(fields.process) + "/fd/" + std::to_string(fields.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) {
      return cudaErrorInvalidResourceHandle;
    }
    add(address, device_memory(current_context()->device, fields.size, file)).shared = true;
    close(file);
    ++host.tallies["IPC opens"];
    ++host.tallies["live handles"];
    return cudaSuccess;
  });
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  return release([&](machine& host) {
    remove(address);
    --host.tallies["live handles"];
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
