#pragma once

#include <ctime>
#include <deque>
#include <nlohmann/json.hpp>

#include "runtime/server/metrics.hpp"
#include "runtime/server/model_endpoint.hpp"

namespace spillway::control {

/// Answers each path, or hands the request to its model's endpoint.
class routes {
 public:
  /// `endpoints` must outlive it.
  explicit routes(std::deque<model_endpoint>& endpoints) : endpoints_(endpoints) {}

  /// The run's report so far.
  void show(json report);
  void handle(http_exchange& exchange);
  /// A report's `models`.
  [[nodiscard]] json figures_of_models() const;

 private:
  /// `rest` follows "/v2/models/".
  void handle_model(http_exchange& exchange, std::string_view rest);
  void handle_openai(http_exchange& exchange);
  void complete(http_exchange& exchange, request_form form);
  /// Null, after a response, if there is none of that name and protocol.
  model_endpoint* find_model(http_exchange& exchange, std::string_view name, bool is_openai);
  http_response get(std::string_view path);
  [[nodiscard]] http_response readiness() const;
  [[nodiscard]] json status() const;

  std::deque<model_endpoint>& endpoints_;
  json report_;
  const std::time_t started_at_ = std::time(nullptr);
  metrics_page metrics_;
};

}  // namespace spillway::control
