#include "benchmarks/raw_ucx.hpp"

#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "gpu/buffer.hpp"
#include "gpu/device.hpp"
#include "gpu/host/thread_tuning.hpp"

namespace spillway::bench {
namespace {

/// For the two processes, which have only their exit status to speak with.
void require(bool success) {
  if (!success) {
    _exit(1);
  }
}

ucp_worker_h make_worker(int core) {
  alarm(60);
  gpu::pin_thread(pthread_self(), std::span(&core, 1));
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

void receive(int core, const gpu::buffer& data, std::size_t count, int address_out) {
  ucp_worker_h worker = make_worker(core);
  ucp_address_t* address = nullptr;
  std::size_t length = 0;
  require(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
  require(write(address_out, address, length) > 0);
  while (count-- > 0) {
    complete(worker, ucp_tag_recv_nbx(worker, data.data.get(), data.size, 0, 0, &plainly));
  }
}

// A synchronous send of this size ends when the receiver has all of it.
void send(int core, const gpu::buffer& data, std::size_t count, int address_in, int times_out) {
  ucp_worker_h worker = make_worker(core);
  std::array<char, 4096> address{};
  require(read(address_in, address.data(), address.size()) > 0);
  const ucp_ep_params_t peer{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                             .address = reinterpret_cast<ucp_address_t*>(address.data())};
  ucp_ep_h endpoint = nullptr;
  require(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
  while (count-- > 0) {
    const auto began = std::chrono::steady_clock::now();
    complete(worker, ucp_tag_send_sync_nbx(endpoint, data.data.get(), data.size, 0, &plainly));
    const double seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    require(write(times_out, &seconds, sizeof(seconds)) > 0);
  }
}

}  // namespace

std::vector<double> time_raw_ucx(std::size_t bytes, std::size_t count) {
  const std::vector<int> cores = gpu::host_device().partitions;
  std::array<int, 2> address{};
  std::array<int, 2> times{};
  if (cores.size() < 2 || pipe(address.data()) != 0 || pipe(times.data()) != 0) {
    throw std::runtime_error("timing UCX needs two cores and two pipes");
  }
  std::array<pid_t, 2> processes{};
  for (const int side : {0, 1}) {
    processes[side] = fork();
    if (processes[side] == 0) {
      const gpu::buffer data = gpu::allocate_host(bytes);
      std::fill_n(data.data.get(), bytes, std::byte(1));
      if (side == 0) {
        receive(cores[side], data, count, address[1]);
      } else {
        send(cores[side], data, count, address[0], times[1]);
      }
      _exit(0);
    }
  }
  for (const int end : {address[0], address[1], times[1]}) {
    close(end);
  }
  for (const pid_t process : processes) {
    waitpid(process, nullptr, 0);
  }
  std::vector<double> seconds(count);
  const auto got = read(times[0], seconds.data(), count * sizeof(double));
  close(times[0]);
  if (std::cmp_not_equal(got, count * sizeof(double))) {
    throw std::runtime_error("UCX could not move a message between two processes");
  }
  return seconds;
}

}  // namespace spillway::bench
