#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <spillway/context.hpp>
#include <string>
#include <vector>

#include "gpu/open_device.hpp"
#include "runtime/base/time.hpp"

namespace spillway {

class caller_states;
class gpu_fault_watch;
class notice_box;
class stage_actor;
struct instance_name;

/// What a lane does for the step that it is running.
class lane_services {
 public:
  virtual ~lane_services() = default;
  [[nodiscard]] virtual run_time now() const = 0;
  virtual void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) = 0;
  /// The calling thread has entered it.
  [[nodiscard]] virtual gpu::stream& stream() const = 0;
  /// The step begins or ceases to wait for other replicas. Its thread is not one that can be
  /// parked.
  virtual void await_replicas(bool /*waiting*/) {}
  /// As `context::gpus`.
  [[nodiscard]] virtual std::vector<held_gpu> gpus() const { return {}; }
  /// Null unless it is on a GPU.
  [[nodiscard]] virtual gpu_fault_watch* gpu_steps() const { return nullptr; }
  /// The step has met a sticky `error`, and `failure` says so in full.
  virtual void lose_gpus(const std::string& /*failure*/, const gpu::device_error& /*error*/) {}
  [[nodiscard]] virtual std::shared_ptr<notice_box> notices() const = 0;
  /// Null unless the run serves requests.
  [[nodiscard]] virtual const caller_states* callers() const { return nullptr; }
  /// As `instance_store::take`.
  virtual std::shared_ptr<stage_actor> take_started(const instance_name& /*wanted*/) {
    return nullptr;
  }
  virtual void notify(const std::string& line) = 0;
  [[nodiscard]] virtual const std::filesystem::path& run_folder() const = 0;
};

}  // namespace spillway
