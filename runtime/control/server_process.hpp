#pragma once

#include <functional>
#include <memory>

#include "runtime/cluster/control_channel.hpp"
#include "runtime/model/plan.hpp"
#include "runtime/server/http_port.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway::control {

/// The lead's hold on the HTTP server. That is a process of its own, so that connections and
/// requests outlast generations, and node 0.
class server_process {
 public:
  /// Opens the port. Throws pipeline_error.
  explicit server_process(const server_settings& settings);
  server_process(const server_process&) = delete;
  server_process& operator=(const server_process&) = delete;
  ~server_process();

  [[nodiscard]] const std::string& url() const { return port_.url; }
  /// For each plan of the run. The server's models are those of the last before `start`.
  void bind(plan& planned);
  /// Forks, and calls `prepare` there. Throws pipeline_error.
  void start(const std::function<void()>& prepare);

  // While a generation lives.
  void watch(std::vector<pollfd>& descriptors) const { channel_->watch(descriptors); }
  /// Returns the news of callers. Throws run_error if the server has gone.
  json attend();
  /// The report so far, which gets the `url`.
  void show(json& report);
  /// Has it refuse new requests, and true once the nodes have answered the rest.
  bool close_to_callers();
  /// For a node's fork.
  void disown();

  /// The requests that the last generation had are for the next.
  void prepare_generation(bool may_blame_requests);
  /// Adds the models' figures to the last report, and lets the callers read their answers.
  void close(json& report);

 private:
  /// Null if it does not answer.
  json ask(control_kind question, const json& body = nullptr);

  http_port port_;
  descriptor links_;
  std::string links_address_;
  std::vector<served_model> models_;
  pid_t pid_ = 0;
  std::unique_ptr<control_channel> channel_;
  bool is_closing_ = false;
  bool is_paused_ = false;
};

}  // namespace spillway::control
