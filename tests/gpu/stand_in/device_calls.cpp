// Devices, errors, streams, events and the one kernel.

#include <algorithm>
#include <cstdio>
#include <utility>

#include "gpu/cuda/system.hpp"
#include "tests/gpu/stand_in/machine.hpp"

using namespace spillway::stand_in;

namespace {

int driver_version(const machine& host) {
  return host.installed.empty() ? CUDART_VERSION
                                : host.installed.front()->number("driver", CUDART_VERSION);
}

struct error_text {
  const char* name;
  const char* meaning;
};

error_text text_of(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidConfiguration:
      return {"cudaErrorInvalidConfiguration", "invalid configuration argument"};
    case cudaErrorDevicesUnavailable:
      return {"cudaErrorDevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable"};
    case cudaErrorIllegalAddress:
      return {"cudaErrorIllegalAddress", "an illegal memory access was encountered"};
    default:
      return {"cudaErrorOfTheStandIn", "an injected error"};
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).meaning; }

cudaError_t cudaGetLastError() {
  const cudaError_t sticky = release([](machine&) {});
  const cudaError_t last = std::exchange(last_error(), cudaSuccess);
  return sticky != cudaSuccess ? sticky : last;
}

cudaError_t cudaGetDeviceCount(int* count) {
  release([](machine& host) { host.boot(); });
  return call(__func__, [&](machine& host) {
    if (driver_version(host) / 1000 < CUDART_VERSION / 1000) {
      return cudaErrorInsufficientDriver;
    }
    *count = static_cast<int>(host.visible.size());
    return host.visible.empty() ? cudaErrorNoDevice : cudaSuccess;
  });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return release([&](machine& host) { *version = driver_version(host); });
}

cudaError_t cudaSetDevice(int ordinal) {
  return call(__func__, [&](machine& host) {
    if (host.at(ordinal).has("busy")) {
      return cudaErrorDevicesUnavailable;
    }
    make_current(host.at(ordinal).primary);
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  return call(__func__, [&](machine& host) {
    const gpu& device = host.at(ordinal);
    std::snprintf(properties->name, sizeof properties->name, "Stand-in GPU%s",
                  device.has("mig") ? " MIG 3g.40gb" : "");
    properties->totalGlobalMem = device.memory_bytes();
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  return call(__func__, [&](machine& host) {
    const gpu& device = host.at(ordinal);
    const std::map<cudaDeviceAttr, int> known{
        {cudaDevAttrMultiProcessorCount, device.sms()},
        {cudaDevAttrMaxThreadsPerMultiProcessor, sm_threads},
        {cudaDevAttrMpsEnabled, device.has("mps")},
        {cudaDevAttrMemoryPoolsSupported, !device.has("no_pools")}};
    *value = known.at(attribute);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call(__func__, [&](machine&) {
    *least = least_priority;
    *greatest = greatest_priority;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return call(__func__, [&](machine&) {
    require(flags == cudaStreamNonBlocking, "no stream waits for the default stream");
    require(current_context() != nullptr, "a stream is made with a context current");
    *stream = make_stream(current_context(), priority);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  std::uint64_t last = 0;
  clock::time_point due;
  release([&](machine&) {
    require(stream != nullptr && stream->live, "only a live stream is synchronized");
    last = stream->submitted;
    due = stream->busy_until;
  });
  std::this_thread::sleep_until(due);
  return release([&](machine&) { stream->complete_up_to(last); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return release([&](machine& host) {
    require(std::exchange(stream->live, false), "a stream is destroyed once");
    stream->complete_up_to(stream->submitted);
    --stream->context->streams;
    --host.tallies["live handles"];
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, [&](machine& host) {
    require((flags & cudaEventDisableTiming) != 0, "events that are polled keep no time");
    require(current_context() != nullptr, "an event is made with a context current");
    ++current_context()->events;
    ++host.tallies["live handles"];
    *event = host.keep(CUevent_st{.context = current_context()});
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&](machine&) {
    require(event->live && event->context == usable(stream).context,
            "an event records only on a stream of its own context");
    event->stream = stream;
    event->number = stream->submitted;
    event->due = stream->busy_until;
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, [&](machine&) {
    require(event->live && event->stream != nullptr, "only a recorded event is polled");
    if (clock::now() < event->due) {
      return cudaErrorNotReady;
    }
    event->stream->complete_up_to(event->number);
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return release([&](machine& host) {
    require(std::exchange(event->live, false), "an event is destroyed once");
    --event->context->events;
    --host.tallies["live handles"];
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t spillway::gpu::cuda::launch_burn(cudaStream_t stream, unsigned blocks,
                                             unsigned block_nanoseconds) {
  return call(__func__, [&](machine& host) {
    const auto sms = static_cast<long>(usable(stream).context->sms.count());
    const long places = sms * (sm_threads / burn_block_threads);
    const long nanoseconds = (blocks + places - 1) / places * block_nanoseconds;
    stream->submit(std::chrono::nanoseconds(nanoseconds),
                   [stream] { --stream->kernels_in_flight; });
    ++stream->kernels_in_flight;
    if (nanoseconds == 0) {
      return cudaSuccess;
    }
    require(blocks % places == 0, "the blocks of `burn` fill their SMs");
    const auto raise_to = [&](const char* tally, long value) {
      host.tallies[tally] = std::max(host.tallies[tally], value);
    };
    ++host.tallies["kernels"];
    host.tallies["SM ns"] += sms * nanoseconds;
    raise_to("longest kernel ns", nanoseconds);
    raise_to("most in flight", stream->priority == least_priority ? stream->kernels_in_flight : 0);
    host.sticky = host.injected("kernel");  // The launch itself succeeds.
    return cudaSuccess;
  });
}
