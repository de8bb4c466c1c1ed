#include "runtime/server/access.hpp"

#include <arpa/inet.h>
#include <sodium.h>

#include "runtime/base/suggestion.hpp"

namespace spillway::control {
namespace {

bool shows_token(const http_exchange& exchange, const std::string& token) {
  constexpr std::string_view scheme = "bearer ";
  const std::string_view header = exchange.header("Authorization").value_or("");
  const std::string shown = lower_case(header.substr(0, scheme.size())) == scheme
                                ? std::string(header.substr(scheme.size()))
                                : exchange.password();
  return shown.size() == token.size() &&
         sodium_memcmp(shown.data(), token.data(), token.size()) == 0;
}

bool names_this_host(std::string_view host_header, const http_port& port) {
  const std::string name = lower_case(host_header.substr(0, host_header.find(':')));
  in_addr number{};
  return name.empty() || name.starts_with('[') || name == "localhost" ||
         name == lower_case(port.host) || inet_pton(AF_INET, name.c_str(), &number) == 1;
}

}  // namespace

bool is_health_probe(const http_exchange& exchange) {
  return exchange.path == "/v2/health/live" || exchange.path == "/v2/health/ready" ||
         exchange.path == "/health";
}

std::optional<http_response> check_access(const http_exchange& exchange, const http_port& port) {
  const std::string_view host = exchange.header("Host").value_or("");
  // A browser can be made to call any port, and adds a password that it remembers.
  if (const auto origin = exchange.header("Origin");
      origin && !origin->ends_with("://" + std::string(host))) {
    return http_response::error(403, "pages of other sites may not call this server");
  }
  if (port.token.empty()) {
    if (const auto user = exchange.local_user(); user != geteuid() && user != uid_t{0}) {
      return http_response::error(
          403, "without --token-file, only the run's own user and root may call this server");
    }
    // A site can also have its own name lead to loopback.
    return names_this_host(host, port)
               ? std::nullopt
               : std::optional(http_response::error(
                     403, "without --token-file, the Host header must be localhost or an address"));
  }
  // Probes can seldom show a token, and learn nothing.
  if (is_health_probe(exchange) || shows_token(exchange, port.token)) {
    return std::nullopt;
  }
  http_response refusal = http_response::error(
      401, "show the run's token as `Authorization: Bearer TOKEN`, or as any user's password");
  refusal.headers.emplace_back("WWW-Authenticate", R"(Basic realm="spillway")");
  return refusal;
}

}  // namespace spillway::control
