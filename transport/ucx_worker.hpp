#pragma once

#include <ucp/api/ucp.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace spillway::transport {

/// Throws std::runtime_error, saying that UCX cannot do `action`, unless `status` is UCS_OK.
void check(ucs_status_t status, std::string_view action);

/// A UCX context and worker, set up for active messages between nodes. One thread
/// uses it at a time, except for `wake`.
class ucx_worker {
 public:
  /// With no network `interfaces`, it keeps to loopback.
  explicit ucx_worker(const std::vector<std::string>& interfaces);

  [[nodiscard]] ucp_worker_h get() const { return worker_.get(); }
  [[nodiscard]] const std::string& address() const { return address_; }
  /// Whether a buffer to send may be in CUDA memory.
  [[nodiscard]] bool reads_gpu_memory() const;

  /// Moves what can move, running UCX's callbacks. False if nothing did.
  bool progress();
  /// Sleeps until something arrives, `wake` is called or `limit` has passed. Call it only after
  /// `progress` has found nothing to do.
  void sleep(std::optional<std::chrono::milliseconds> limit);
  void wake() const;

 private:
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  std::string address_;
  int events_ = -1;
  /// How many times in a row UCX has declined to be armed.
  int refusals_ = 0;
};

}  // namespace spillway::transport
