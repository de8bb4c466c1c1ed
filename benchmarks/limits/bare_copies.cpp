#include <poll.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "benchmarks/limits/limits.hpp"
#include "benchmarks/limits/side_process.hpp"
#include "gpu/buffer.hpp"

namespace spillway::bench {
namespace {

gpu::buffer filled(std::size_t bytes) {
  gpu::buffer made = gpu::allocate_host(bytes);
  std::memset(made.data.get(), 1, bytes);
  return made;
}

/// For the two processes, which have only their exit status to speak with.
void require(bool success) {
  if (!success) {
    _exit(1);
  }
}

ucp_worker_h make_worker() {
  ucp_config_t* config = nullptr;
  require(ucp_config_read(nullptr, nullptr, &config) == UCS_OK);
  require(ucp_config_modify(config, "NET_DEVICES", "lo") == UCS_OK);
  const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
  ucp_context_h context = nullptr;
  require(ucp_init(&features, config, &context) == UCS_OK);
  const ucp_worker_params_t defaults{};
  ucp_worker_h worker = nullptr;
  require(ucp_worker_create(context, &defaults, &worker) == UCS_OK);
  return worker;
}

void complete(ucp_worker_h worker, void* request) {
  require(!UCS_PTR_IS_ERR(request));
  if (request != nullptr) {
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
      ucp_worker_progress(worker);
    }
    require(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
  }
}

const ucp_request_param_t plainly{};

double receive(const gpu::buffer& data, int address_out) {
  ucp_worker_h worker = make_worker();
  ucp_address_t* address = nullptr;
  std::size_t length = 0;
  require(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
  require(write(address_out, address, length) > 0);
  return median_seconds([&] {
    complete(worker, ucp_tag_recv_nbx(worker, data.data.get(), data.size, 0, 0, &plainly));
  });
}

// A synchronous send of this size ends when the receiver has all of it.
double send(const gpu::buffer& data, int address_in) {
  ucp_worker_h worker = make_worker();
  std::array<char, 4096> address{};
  pollfd coming{.fd = address_in, .events = POLLIN};
  poll(&coming, 1, -1);
  require(read(address_in, address.data(), address.size()) > 0);
  const ucp_ep_params_t peer{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                             .address = reinterpret_cast<ucp_address_t*>(address.data())};
  ucp_ep_h endpoint = nullptr;
  require(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
  return median_seconds([&] {
    complete(worker, ucp_tag_send_sync_nbx(endpoint, data.data.get(), data.size, 0, &plainly));
  });
}

}  // namespace

double memcpy_seconds(std::size_t bytes) {
  side_process timed({0}, [&] {
    const gpu::buffer from = filled(bytes);
    const gpu::buffer to = filled(bytes);
    return median_seconds([&] { std::memcpy(to.data.get(), from.data.get(), bytes); });
  });
  return timed.result();
}

double raw_ucx_seconds(std::size_t bytes) {
  const pipe_ends address = make_pipe();
  side_process receiver({0}, [&] { return receive(filled(bytes), address.writer.get()); });
  side_process sender({1}, [&] { return send(filled(bytes), address.reader.get()); });
  receiver.result();
  return sender.result();
}

}  // namespace spillway::bench
