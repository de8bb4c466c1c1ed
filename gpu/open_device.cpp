#include "gpu/open_device.hpp"

#include "gpu/backend.hpp"
#include "gpu/host/open_host.hpp"
#include "gpu/survey.hpp"

namespace spillway::gpu {

stream*& current_stream() {
  thread_local stream* current = nullptr;
  return current;
}

std::shared_ptr<open_device> open(const device& described) {
  if (described.kind == device_kind::cpu) {
    return open_host(described);
  }
  widen_hardware_queues();
  return load_backend(backend_module()).open(described, current_stream);
}

}  // namespace spillway::gpu
