#pragma once

#include <poll.h>

#include <chrono>
#include <functional>
#include <list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/server/http_port.hpp"

struct MHD_Connection;
struct MHD_Daemon;

namespace spillway::control {

struct http_response {
  /// With the Open Inference Protocol's body. Under /v1 it is sent in OpenAI's shape.
  static http_response error(int status, std::string_view cause);

  int status = 200;
  std::string body = {};
  const char* type = "application/json";
  std::vector<std::pair<const char*, std::string>> headers = {};
};

class http_server;

/// One request, until its response has been sent or its connection has ended.
class http_exchange {
 public:
  http_exchange(http_server& server, MHD_Connection* connection, std::string verb, std::string url)
      : method(std::move(verb)), path(std::move(url)), server_(server), connection_(connection) {}

  [[nodiscard]] std::optional<std::string_view> header(const char* name) const;
  /// Of Basic authentication.
  [[nodiscard]] std::string password() const;
  /// Nothing if the caller is on another host, or has closed its socket.
  [[nodiscard]] std::optional<uid_t> local_user() const;
  /// The response, or a refusal if the server has no room to keep it until it is read.
  [[nodiscard]] http_response if_it_fits(http_response response) const;
  /// Call once, at any time. Afterwards the exchange must be left alone.
  void respond(http_response response);

  /// In place of `respond`: the body begins with that of `head`, and goes on until `end_stream`.
  /// The request's body is kept meanwhile.
  void begin_stream(http_response head);
  /// False if the server has no room for it.
  [[nodiscard]] bool write(std::string_view more);
  /// Afterwards the exchange must be left alone.
  void end_stream(std::string_view last);
  [[nodiscard]] std::size_t unread_bytes() const { return response_->body.size() - sent_bytes_; }

  std::string method;
  std::string path;
  std::string body;
  /// Called if the caller goes before `respond` or `end_stream`. Then too the exchange must be left
  /// alone.
  std::function<void()> on_gone;
  /// Called when all that has been written to a stream has left.
  std::function<void()> on_caught_up;

 private:
  friend class http_server;

  enum class stream_life : std::uint8_t { none, open, ended };

  void resume();

  http_server& server_;
  MHD_Connection* connection_;
  std::optional<http_response> response_;
  stream_life stream_ = stream_life::none;
  /// Of the response's body, which a stream empties each time that all of it has left.
  std::size_t sent_bytes_ = 0;
  bool is_suspended_ = false;
  /// The whole request has come.
  bool is_complete_ = false;
  std::size_t charged_bytes_ = 0;
};

/// HTTP on the caller's thread, which never waits for a client.
class http_server {
 public:
  static constexpr std::size_t most_body_bytes = std::size_t{256} << 20;
  /// Of all requests and responses together. Small ones are taken beyond it.
  static constexpr std::size_t most_held_bytes = std::size_t{1} << 30;
  static constexpr std::size_t most_connections = 4096;
  static constexpr std::chrono::seconds longest_silence{60};

  struct handlers {
    /// Sees the headers, and may refuse before any of the body is kept.
    std::function<std::optional<http_response>(const http_exchange&)> screen;
    std::function<void(http_exchange&)> handle;
  };

  /// `port` must outlive it. Throws std::runtime_error.
  http_server(const http_port& port, handlers on);
  http_server(const http_server&) = delete;
  http_server& operator=(const http_server&) = delete;
  /// Every exchange that was handled must have had its response.
  ~http_server();

  void watch(std::vector<pollfd>& descriptors) const;
  /// When `run` is due, if none of those becomes readable.
  [[nodiscard]] std::chrono::steady_clock::time_point due_at() const;
  void run();
  /// A response has not been sent whole yet.
  [[nodiscard]] bool is_sending() const { return unsent_ > 0; }

 private:
  friend class http_exchange;
  struct callbacks;

  struct client {
    int socket = -1;
    /// Once it has been looked up.
    std::optional<uid_t> user = {};
    std::optional<http_exchange> exchange = {};
    /// Its place in `waiting_for_`, if it has one.
    std::optional<std::list<client*>::iterator> place = {};
  };

  void admit(client& newcomer);
  void set_waiting_for(client& one, bool waits);
  /// False if the connection is to be closed.
  bool begin(client& from);
  void take_part_of_body(http_exchange& exchange, std::string_view part);
  bool complete(client& from);
  void end_exchange(client& from);
  void hear_hang_ups();
  void close_abandoned();
  [[nodiscard]] bool has_room(const http_exchange& exchange, std::size_t bytes) const;
  static void give_up(http_exchange& exchange);
  bool send_response(client& to);
  /// As the library's callback.
  ssize_t read_stream(client& to, std::span<char> room);
  void charge(http_exchange& exchange, std::size_t bytes);

  handlers on_;
  descriptor hang_ups_;
  MHD_Daemon* daemon_ = nullptr;
  std::size_t connection_limit_;
  std::size_t connections_ = 0;
  /// The clients whose turn it is to send or to read, the longest waited for first.
  std::list<client*> waiting_for_;
  /// Those that have closed their side, and are still connected.
  std::set<client*> hung_up_;
  std::size_t held_bytes_ = 0;
  std::size_t unsent_ = 0;
  bool has_resumed_ = false;
};

}  // namespace spillway::control
