// The calls that are reached through cudaGetDriverEntryPointByVersion.

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/gpu/stand_in/machine.hpp"

using namespace spillway::stand_in;

// NOLINTNEXTLINE(readability-identifier-naming)
struct CUdevResourceDesc_st {
  gpu* device;
  sm_set sms;
};

namespace {

constexpr unsigned group_sms = 8;

/// What a CUdevResource keeps in its padding.
struct origin {
  gpu* device;
  unsigned first_sm;
  /// Zero for the device's own.
  long split;
  bool remainder;
};

origin origin_of(const CUdevResource& resource) {
  require(resource.type == CU_DEV_RESOURCE_TYPE_SM, "only a valid resource is used");
  origin found{};
  std::memcpy(&found, resource._internal_padding, sizeof found);
  return found;
}

CUdevResource make_resource(const origin& from, unsigned sms) {
  CUdevResource made{};
  made.type = sms == 0 ? CU_DEV_RESOURCE_TYPE_INVALID : CU_DEV_RESOURCE_TYPE_SM;
  made.sm = {sms, group_sms, group_sms};
  std::memcpy(made._internal_padding, &from, sizeof from);
  return made;
}

CUresult driver_call(const char* name, const std::function<cudaError_t(machine&)>& body) {
  const cudaError_t runtime_error = last_error();
  const auto result = static_cast<CUresult>(call(name, body));
  last_error() = runtime_error;
  return result;
}

CUcontext context_in(CUgreenCtx green) { return reinterpret_cast<CUcontext>(green); }

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult get_uuid(CUuuid* uuid, CUdevice device) {
  return driver_call("cuDeviceGetUuid", [&](machine& host) {
    std::ranges::fill(uuid->bytes, static_cast<char>(host.at(device).index + 1));
    return cudaSuccess;
  });
}

CUresult get_context(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  release([&](machine&) { make_current(context); });
  return CUDA_SUCCESS;
}

CUresult get_resource(CUdevice device, CUdevResource* resource, CUdevResourceType type) {
  return driver_call("cuDeviceGetDevResource", [&](machine& host) {
    require(type == CU_DEV_RESOURCE_TYPE_SM, "SMs are the only resource");
    *resource = make_resource({.device = &host.at(device)}, host.at(device).sms());
    return cudaSuccess;
  });
}

CUresult split(CUdevResource* groups, unsigned* count, const CUdevResource* input,
               CUdevResource* rest, unsigned flags, unsigned least_sms) {
  return driver_call("cuDevSmResourceSplitByCount", [&](machine& host) {
    const origin whole = origin_of(*input);
    require(whole.split == 0, "a group is not split again");
    require(flags == 0 && least_sms <= group_sms, "a device is split into its smallest groups");
    const unsigned possible =
        std::min<unsigned>(input->sm.smCount / group_sms, whole.device->number("groups", 99));
    *count = groups == nullptr ? possible : std::min(*count, possible);
    if (groups != nullptr) {
      const long number = ++host.tallies["splits"];
      for (unsigned group = 0; group < *count; ++group) {
        groups[group] = make_resource({whole.device, group * group_sms, number, false}, group_sms);
      }
      if (const unsigned dealt = *count * group_sms; rest != nullptr) {
        *rest = make_resource({whole.device, dealt, number, true}, input->sm.smCount - dealt);
      }
    }
    return cudaSuccess;
  });
}

CUresult describe(CUdevResourceDesc* description, CUdevResource* resources, unsigned count) {
  return driver_call("cuDevResourceGenerateDesc", [&](machine& host) {
    const origin first = origin_of(resources[0]);
    sm_set sms;
    for (unsigned at = 0; at < count; ++at) {
      const origin part = origin_of(resources[at]);
      require(part.split == first.split, "a descriptor combines outputs of one split");
      if (part.remainder && count > 1 && part.device->has("lone_remainder")) {
        return cudaErrorInvalidResourceConfiguration;
      }
      sms |= ~sm_set() >> (sms.size() - resources[at].sm.smCount) << part.first_sm;
    }
    *description = host.keep(CUdevResourceDesc_st{first.device, sms});
    return cudaSuccess;
  });
}

CUresult create_green(CUgreenCtx* green, CUdevResourceDesc description, CUdevice device,
                      unsigned flags) {
  return driver_call("cuGreenCtxCreate", [&](machine& host) {
    gpu* const on = &host.at(device);
    require(flags == CU_GREEN_CTX_DEFAULT_STREAM, "CU_GREEN_CTX_DEFAULT_STREAM is mandatory");
    require(description->device == on, "a descriptor is used on its own device");
    require(current_context() == on->primary, "the primary context comes up first");
    const auto overlaps = [&](CUcontext other) {
      return other->device == on && (other->sms & description->sms).any();
    };
    if (on->has("no_overlap") && std::ranges::any_of(host.green_contexts, overlaps)) {
      return cudaErrorInvalidResourceConfiguration;
    }
    CUcontext made = host.keep(CUctx_st{.device = on, .sms = description->sms, .green = true});
    host.green_contexts.push_back(made);
    ++host.tallies["green contexts"];
    ++host.tallies["live handles"];
    *green = reinterpret_cast<CUgreenCtx>(made);
    return cudaSuccess;
  });
}

CUresult destroy_green(CUgreenCtx green) {
  return static_cast<CUresult>(release([&](machine& host) {
    CUcontext context = context_in(green);
    require(context->streams == 0 && context->events == 0,
            "streams and events are destroyed before their green context");
    require(context->holder == std::thread::id(), "a context is not destroyed while it is current");
    require(std::exchange(context->live, false), "a context is destroyed once");
    std::erase(host.green_contexts, context);
    --host.tallies["live handles"];
  }));
}

CUresult context_of_green(CUcontext* context, CUgreenCtx green) {
  *context = context_in(green);
  return CUDA_SUCCESS;
}

CUresult create_green_stream(CUstream* stream, CUgreenCtx green, unsigned flags, int priority) {
  return driver_call("cuGreenCtxStreamCreate", [&](machine&) {
    require(flags == CU_STREAM_NON_BLOCKING, "CU_STREAM_NON_BLOCKING is mandatory");
    *stream = make_stream(context_in(green), priority);
    return cudaSuccess;
  });
}

struct entry_point {
  entry_point(auto* function, unsigned its_version)
      : address(reinterpret_cast<void*>(function)), version(its_version) {}
  void* address;
  unsigned version;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  static const std::map<std::string, entry_point> entry_points{
      {"cuDeviceGet", {get_device, 2000}},
      {"cuDeviceGetUuid", {get_uuid, 11040}},
      {"cuCtxGetCurrent", {get_context, 4000}},
      {"cuCtxSetCurrent", {set_context, 4000}},
      {"cuDeviceGetDevResource", {get_resource, 12040}},
      {"cuDevSmResourceSplitByCount", {split, 12040}},
      {"cuDevResourceGenerateDesc", {describe, 12040}},
      {"cuGreenCtxCreate", {create_green, 12040}},
      {"cuGreenCtxDestroy", {destroy_green, 12040}},
      {"cuCtxFromGreenCtx", {context_of_green, 12040}},
      {"cuGreenCtxStreamCreate", {create_green_stream, 12050}}};
  return call(__func__, [&](machine& host) {
    const entry_point& found = entry_points.at(name);
    require(version == found.version && flags == cudaEnableDefault,
            "an entry point is asked for by the version of its signature");
    const bool missing = host.host_has("no_green") && version >= 12040;
    *function = missing ? nullptr : found.address;
    *status = missing ? cudaDriverEntryPointSymbolNotFound : cudaDriverEntryPointSuccess;
    return cudaSuccess;
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
