#include "runtime/server/routes.hpp"

#include <fmt/format.h>

#include <charconv>

#include "runtime/base/suggestion.hpp"
#include "runtime/server/page/page.hpp"
#include "runtime/serving/json_elements.hpp"
#include "runtime/serving/request_json.hpp"

namespace spillway::control {
namespace {

http_response json_response(const json& body) { return {.body = json_text(body)}; }

http_response wrong_method(const char* allowed) {
  http_response refusal = http_response::error(405, fmt::format("this path takes {}", allowed));
  refusal.headers.emplace_back("Allow", allowed);
  return refusal;
}

void respond_to_reader(http_exchange& exchange, http_response response) {
  const bool only_reads = exchange.method == "GET" || exchange.method == "HEAD";
  exchange.respond(only_reads || response.status == 404 ? std::move(response)
                                                        : wrong_method("GET, HEAD"));
}

bool speaks_openai(const model_endpoint& endpoint) { return endpoint.model().speaks_openai; }

void infer(http_exchange& exchange, model_endpoint& endpoint, request_form by) {
  link_frame form{.form = by};
  const auto length = exchange.header("Inference-Header-Content-Length");
  const auto is_count = [&](std::string_view text) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), form.json_bytes);
    return error == std::errc() && end == text.end();
  };
  if (exchange.method != "POST") {
    exchange.respond(wrong_method("POST"));
  } else if (exchange.header("Content-Encoding").value_or("identity") != "identity") {
    exchange.respond(http_response::error(415, "send the body without compression"));
  } else if (length && !is_count(*length)) {
    exchange.respond(
        http_response::error(400, "Inference-Header-Content-Length must be a number of bytes"));
  } else {
    endpoint.take(exchange, form);
  }
}

http_response describe(const model_endpoint& endpoint, std::string_view action) {
  if (action.empty()) {
    return json_response(describe_model(endpoint.model()));
  }
  if (action == "/ready") {
    const auto cause = endpoint.why_not_ready();
    return cause ? http_response::error(503, *cause)
                 : json_response({{"name", endpoint.model().name}, {"ready", true}});
  }
  return http_response::error(404, action.starts_with("/versions/")
                                       ? "only the latest version is served: name none"
                                       : "a model has /ready, /infer, /infer_stream and /raw");
}

}  // namespace

void routes::show(json report) {
  report_ = std::move(report);
  for (model_endpoint& endpoint : endpoints_) {
    endpoint.observe(report_);
  }
}

void routes::handle(http_exchange& exchange) {
  constexpr std::string_view models = "/v2/models/";
  if (exchange.path.starts_with(models)) {
    handle_model(exchange, std::string_view(exchange.path).substr(models.size()));
    return;
  }
  if (exchange.path.starts_with("/v1/")) {
    handle_openai(exchange);
  } else {
    respond_to_reader(exchange, get(exchange.path));
  }
}

model_endpoint* routes::find_model(http_exchange& exchange, std::string_view name, bool is_openai) {
  std::vector<std::string> known;
  for (model_endpoint& endpoint : endpoints_) {
    if (speaks_openai(endpoint) != is_openai) {
      continue;
    }
    if (known.emplace_back(endpoint.model().name) == name) {
      return &endpoint;
    }
  }
  exchange.respond(http_response::error(
      404, fmt::format(R"(there is no model "{:.100}". {})", name,
                       known.empty() ? fmt::format(R"(No stage of this pipeline uses "{}".)",
                                                   is_openai ? "openai" : "http")
                                     : suggest(name.substr(0, 100), known))));
  return nullptr;
}

void routes::handle_openai(http_exchange& exchange) {
  constexpr std::string_view one_model = "/v1/models/";
  const auto describe_card = [&](const model_endpoint& endpoint) -> json {
    return {{"id", endpoint.model().name},
            {"object", "model"},
            {"created", started_at_},
            {"owned_by", "spillway"}};
  };
  if (exchange.path == "/v1/chat/completions") {
    complete(exchange, request_form::chat);
  } else if (exchange.path == "/v1/completions") {
    complete(exchange, request_form::completion);
  } else if (exchange.path == "/v1/models") {
    json cards = json::array();
    for (const model_endpoint& endpoint : endpoints_) {
      if (speaks_openai(endpoint)) {
        cards.push_back(describe_card(endpoint));
      }
    }
    respond_to_reader(exchange, json_response({{"object", "list"}, {"data", cards}}));
  } else if (!exchange.path.starts_with(one_model)) {
    exchange.respond(http_response::error(
        404, "the paths under /v1 are /chat/completions, /completions and /models"));
  } else if (const model_endpoint* const endpoint =
                 find_model(exchange, exchange.path.substr(one_model.size()), true)) {
    respond_to_reader(exchange, json_response(describe_card(*endpoint)));
  }
}

// With one model it needs no look at the body, so a refusal is cheap.
void routes::complete(http_exchange& exchange, request_form form) {
  if (std::ranges::count_if(endpoints_, speaks_openai) == 1 || exchange.method != "POST") {
    const auto only = std::ranges::find_if(endpoints_, speaks_openai);
    only != endpoints_.end() ? infer(exchange, *only, form)
                             : exchange.respond(wrong_method("POST"));
    return;
  }
  try {
    const json name = parse_request(exchange.body, "model").value("model", json());
    if (!name.is_string()) {
      reject(R"("model" must name one of those that /v1/models lists)");
    }
    if (model_endpoint* const endpoint = find_model(exchange, name.get<std::string>(), true)) {
      infer(exchange, *endpoint, form);
    }
  } catch (const std::invalid_argument& mistake) {
    exchange.respond(http_response::error(400, mistake.what()));
  }
}

void routes::handle_model(http_exchange& exchange, std::string_view rest) {
  const std::string_view name = rest.substr(0, rest.find('/'));
  const std::string_view action = rest.substr(name.size());
  model_endpoint* const endpoint = find_model(exchange, name, false);
  if (endpoint == nullptr) {
    return;
  }
  if (action == "/infer" || action == "/raw") {
    infer(exchange, *endpoint, action == "/raw" ? request_form::raw : request_form::inference);
  } else if (action == "/infer_stream") {
    infer(exchange, *endpoint, request_form::inference_stream);
  } else {
    respond_to_reader(exchange, describe(*endpoint, action));
  }
}

http_response routes::get(std::string_view path) {
  if (path == "/") {
    return {.body = page_for(status()), .type = "text/html; charset=utf-8"};
  }
  if (path == "/status") {
    return json_response(status());
  }
  if (path == "/metrics") {
    return {.body = metrics_.text(status()), .type = "text/plain; version=0.0.4; charset=utf-8"};
  }
  if (path == "/v2" || path == "/v2/") {
    return json_response({{"name", "spillway"},
                          {"version", SPILLWAY_VERSION},
                          {"extensions", json::array({"binary_tensor_data"})}});
  }
  if (path == "/v2/health/live") {
    return json_response({{"live", true}});
  }
  if (path == "/v2/health/ready" || path == "/health") {
    return readiness();
  }
  return http_response::error(
      404, "the paths are /, /status, /metrics, /health and those under /v1 and /v2");
}

http_response routes::readiness() const {
  for (const model_endpoint& endpoint : endpoints_) {
    // This path needs no token, so it names no model or stage.
    if (endpoint.why_not_ready()) {
      const char* const cause = endpoint.is_closed() ? "the run is ending" : "a model is loading";
      return {503, json_text({{"ready", false}, {"error", cause}})};
    }
  }
  return json_response({{"ready", true}});
}

json routes::figures_of_models() const {
  json models = json::object();
  for (const model_endpoint& endpoint : endpoints_) {
    models[endpoint.model().name] = endpoint.figures();
  }
  return models;
}

json routes::status() const {
  json status = report_;
  if (!endpoints_.empty()) {
    status["models"] = figures_of_models();
  }
  return status;
}

}  // namespace spillway::control
