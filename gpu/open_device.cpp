#include "gpu/open_device.hpp"

#include "gpu/host/open_host.hpp"

namespace spillway::gpu {

stream*& current_stream() {
  thread_local stream* current = nullptr;
  return current;
}

gpu_survey find_gpus() { return {.why_none = "this build has no GPU back end"}; }

std::shared_ptr<open_device> open(const device& described) { return open_host(described); }

}  // namespace spillway::gpu
