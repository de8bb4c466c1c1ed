#include "gpu/host/open_host.hpp"

#include <algorithm>

#include "gpu/host/thread_tuning.hpp"

namespace spillway::gpu {
namespace {

/// It has no state, so one serves every lane.
class host_stream final : public stream {
 public:
  void enter() override { current_stream() = this; }
  void leave() noexcept override { current_stream() = nullptr; }
  [[nodiscard]] void* handle() const override { return nullptr; }
  [[nodiscard]] int sm_count() const override { return 0; }
  void pace() override {}
  void finish() override {}

  // The thread's clock costs a system call, and the wall clock does not. The first never runs
  // faster than the second, so spinning on the wall clock for what is left cannot overshoot.
  void burn(std::chrono::nanoseconds time) override {
    if (time.count() == 0) {
      return;
    }
    const auto end = thread_cpu_time() + time;
    for (auto left = time; left.count() > 0; left = end - thread_cpu_time()) {
      const auto until = std::chrono::steady_clock::now() + left;
      while (std::chrono::steady_clock::now() < until) {
      }
    }
  }

  void upload(std::byte* to, const std::byte* from_host, std::size_t size) override {
    copy(to, from_host, size);
  }
  void download(std::byte* to_host, const std::byte* from, std::size_t size) override {
    copy(to_host, from, size);
  }
  void copy(std::byte* to, const std::byte* from, std::size_t size) override {
    std::copy_n(from, size, to);
  }
};

class opened_host final : public open_device {
 public:
  explicit opened_host(device described) : description_(std::move(described)) {}

  [[nodiscard]] const device& description() const override { return description_; }
  stream& stream_on(std::size_t /*first*/, std::size_t /*count*/, urgency /*priority*/) override {
    return stream_;
  }
  buffer allocate(std::size_t size) override { return allocate_host(size); }
  void upload(std::byte* to, const std::byte* from_host, std::size_t size) override {
    stream_.copy(to, from_host, size);
  }
  void download(std::byte* to_host, const std::byte* from, std::size_t size) override {
    stream_.copy(to_host, from, size);
  }
  [[nodiscard]] std::optional<double> energy_joules() const override { return std::nullopt; }

 private:
  device description_;
  host_stream stream_;
};

}  // namespace

std::shared_ptr<open_device> open_host(const device& described) {
  return std::make_shared<opened_host>(described);
}

}  // namespace spillway::gpu
