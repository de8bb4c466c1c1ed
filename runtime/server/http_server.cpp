#include "runtime/server/http_server.hpp"

#include <fmt/format.h>
#include <microhttpd.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include <array>
#include <cstdlib>

#include "runtime/server/socket_owner.hpp"
#include "runtime/serving/inference_reply.hpp"
#include "runtime/serving/openai_reply.hpp"

namespace spillway::control {
namespace {

/// For those that come before the ones that they displace have been closed.
constexpr std::size_t spare_connections = 64;
constexpr std::size_t small_body_bytes = std::size_t{64} << 10;

std::size_t possible_connections() {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::min<std::size_t>(http_server::most_connections, descriptors.rlim_cur / 2);
}

http_response body_is_too_long() {
  return http_response::error(
      413, fmt::format("a body may be {} MiB long", http_server::most_body_bytes >> 20));
}

http_response server_is_full() {
  return http_response::error(
      503, fmt::format("the server holds {} MiB of requests and unread answers already",
                       http_server::most_held_bytes >> 20));
}

}  // namespace

http_response http_response::error(int status, std::string_view cause) {
  http_response response{status, error_body(cause)};
  if (status == 429 || status == 503) {
    response.headers.emplace_back("Retry-After", "1");
  }
  return response;
}

std::optional<std::string_view> http_exchange::header(const char* name) const {
  const char* value = MHD_lookup_connection_value(connection_, MHD_HEADER_KIND, name);
  return value != nullptr ? std::optional<std::string_view>(value) : std::nullopt;
}

std::string http_exchange::password() const {
  char* given = nullptr;
  MHD_free(MHD_basic_auth_get_username_password(connection_, &given));
  std::string copy = given != nullptr ? given : "";
  MHD_free(given);
  return copy;
}

http_response http_exchange::if_it_fits(http_response response) const {
  if (!server_.has_room(*this, response.body.size())) {
    return server_is_full();
  }
  return response;
}

void http_exchange::respond(http_response response) {
  response_ = if_it_fits(std::move(response));
  if (response_->status >= 400 && path.starts_with("/v1/")) {
    response_->body = openai_error_body(response_->status, cause_in(response_->body));
  }
  body = std::string();
  body.shrink_to_fit();
  server_.charge(*this, response_->body.size());
  ++server_.unsent_;
  resume();
}

void http_exchange::begin_stream(http_response head) {
  stream_ = stream_life::open;
  response_ = std::move(head);
  server_.charge(*this, body.size() + response_->body.size());
  ++server_.unsent_;
  resume();
}

bool http_exchange::write(std::string_view more) {
  if (!server_.has_room(*this, response_->body.size() + more.size())) {
    return false;
  }
  server_.charge(*this, body.size() + response_->body.append(more).size());
  resume();
  return true;
}

void http_exchange::end_stream(std::string_view last) {
  stream_ = stream_life::ended;
  server_.charge(*this, body.size() + response_->body.append(last).size());
  resume();
}

void http_exchange::resume() {
  if (std::exchange(is_suspended_, false)) {
    MHD_resume_connection(connection_);
    server_.has_resumed_ = true;
  }
}

struct http_server::callbacks {
  static client& client_of(MHD_Connection* connection) {
    return *static_cast<client*>(
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context);
  }

  static void connection_changed(void* owner, MHD_Connection* connection, void** context,
                                 MHD_ConnectionNotificationCode change) {
    http_server& server = *static_cast<http_server*>(owner);
    if (change == MHD_CONNECTION_NOTIFY_STARTED) {
      *context = new client{
          MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd};
      server.admit(*static_cast<client*>(*context));
      return;
    }
    const std::unique_ptr<client> leaver(static_cast<client*>(*context));
    epoll_ctl(server.hang_ups_.get(), EPOLL_CTL_DEL, leaver->socket, nullptr);
    server.end_exchange(*leaver);
    server.set_waiting_for(*leaver, false);
    server.hung_up_.erase(leaver.get());
    --server.connections_;
  }

  // It is called for the headers, for each part of the body, at its end, and after a resumption.
  static MHD_Result request_moved(void* owner, MHD_Connection* connection, const char* url,
                                  const char* method, const char* /*version*/, const char* part,
                                  std::size_t* part_bytes, void** context) {
    http_server& server = *static_cast<http_server*>(owner);
    client& from = client_of(connection);
    try {
      if (std::exchange(*context, &from) == nullptr) {
        from.exchange.emplace(server, connection, method, url);
        return server.begin(from) ? MHD_YES : MHD_NO;
      }
      if (*part_bytes > 0) {
        server.take_part_of_body(*from.exchange, {part, std::exchange(*part_bytes, 0)});
        return MHD_YES;
      }
      return server.complete(from) ? MHD_YES : MHD_NO;
    } catch (const std::bad_alloc&) {
      return MHD_NO;
    }
  }

  static ssize_t stream_wanted(void* of, std::uint64_t /*position*/, char* room, std::size_t size) {
    client& to = *static_cast<client*>(of);
    return to.exchange->server_.read_stream(to, {room, size});
  }

  static void request_ended(void* owner, MHD_Connection* connection, void** /*context*/,
                            MHD_RequestTerminationCode /*how*/) {
    static_cast<http_server*>(owner)->end_exchange(client_of(connection));
  }
};

std::optional<uid_t> http_exchange::local_user() const {
  http_server::client& from = http_server::callbacks::client_of(connection_);
  if (!from.user) {
    from.user = user_at_other_end(from.socket);
  }
  return from.user;
}

http_server::http_server(const http_port& port, handlers on)
    : on_(std::move(on)),
      hang_ups_(checked(epoll_create1(EPOLL_CLOEXEC), "watch connections")),
      connection_limit_(possible_connections()) {
  const bool has_tls = !port.key.empty();
  const auto text = [](const char* value) { return const_cast<char*>(value); };
  std::vector<MHD_OptionItem> options{
      {MHD_OPTION_LISTEN_SOCKET, port.socket.get()},
      {MHD_OPTION_CONNECTION_LIMIT, static_cast<intptr_t>(connection_limit_ + spare_connections)},
      {MHD_OPTION_CONNECTION_TIMEOUT, longest_silence.count()}};
  if (has_tls) {
    options.insert(options.end(),
                   {{MHD_OPTION_HTTPS_MEM_CERT, 0, text(port.certificate.c_str())},
                    {MHD_OPTION_HTTPS_MEM_KEY, 0, text(port.key.c_str())},
                    {MHD_OPTION_HTTPS_PRIORITIES, 0, text("NORMAL:-VERS-TLS1.0:-VERS-TLS1.1")}});
  }
  options.push_back({MHD_OPTION_END});
  daemon_ = MHD_start_daemon(
      MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (has_tls ? MHD_USE_TLS : MHD_NO_FLAG), 0, nullptr,
      nullptr, callbacks::request_moved, this, MHD_OPTION_NOTIFY_CONNECTION,
      callbacks::connection_changed, this, MHD_OPTION_NOTIFY_COMPLETED, callbacks::request_ended,
      this, MHD_OPTION_ARRAY, options.data(), MHD_OPTION_END);
  if (daemon_ == nullptr) {
    throw std::runtime_error(has_tls ? "--tls-cert and --tls-key must be PEM files of a "
                                       "certificate and its own key, which has no password"
                                     : "the HTTP server cannot start");
  }
}

http_server::~http_server() { MHD_stop_daemon(daemon_); }

void http_server::watch(std::vector<pollfd>& descriptors) const {
  descriptors.push_back(
      {.fd = MHD_get_daemon_info(daemon_, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, .events = POLLIN});
  descriptors.push_back({.fd = hang_ups_.get(), .events = POLLIN});
}

std::chrono::steady_clock::time_point http_server::due_at() const {
  MHD_UNSIGNED_LONG_LONG milliseconds = 0;
  return has_resumed_ || MHD_get_timeout(daemon_, &milliseconds) == MHD_YES
             ? std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds)
             : std::chrono::steady_clock::time_point::max();
}

void http_server::run() {
  hear_hang_ups();
  has_resumed_ = false;
  MHD_run(daemon_);
  close_abandoned();
}

// The library does not look at a connection while its request is suspended.
void http_server::hear_hang_ups() {
  std::array<epoll_event, 256> events;
  const int count = epoll_wait(hang_ups_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    client& leaver = *static_cast<client*>(event.data.ptr);
    hung_up_.insert(&leaver);
    if (leaver.exchange && leaver.exchange->is_suspended_) {
      give_up(*leaver.exchange);
    }
  }
}

// The library misses an end that comes with the last data, and would wait out its timeout.
void http_server::close_abandoned() {
  std::erase_if(hung_up_, [](const client* leaver) {
    const auto& exchange = leaver->exchange;
    int unread = 0;
    if ((exchange && exchange->is_complete_) ||
        (ioctl(leaver->socket, FIONREAD, &unread) == 0 && unread > 0)) {
      return false;
    }
    shutdown(leaver->socket, SHUT_RDWR);
    return true;
  });
}

void http_server::give_up(http_exchange& exchange) {
  exchange.on_gone();
  if (exchange.stream_ == http_exchange::stream_life::open) {
    exchange.end_stream("");
  } else {
    exchange.respond(http_response::error(400, "the caller closed its side of the connection"));
  }
}

void http_server::admit(client& newcomer) {
  epoll_event hang_up{.events = EPOLLRDHUP | EPOLLONESHOT, .data = {.ptr = &newcomer}};
  epoll_ctl(hang_ups_.get(), EPOLL_CTL_ADD, newcomer.socket, &hang_up);
  // So idle and slow clients cannot keep others out.
  if (++connections_ > connection_limit_ && !waiting_for_.empty()) {
    shutdown(waiting_for_.front()->socket, SHUT_RDWR);
    set_waiting_for(*waiting_for_.front(), false);
  }
  set_waiting_for(newcomer, true);
}

void http_server::set_waiting_for(client& one, bool waits) {
  if (const auto place = std::exchange(one.place, std::nullopt)) {
    waiting_for_.erase(*place);
  }
  if (waits) {
    one.place = waiting_for_.insert(waiting_for_.end(), &one);
  }
}

void http_server::charge(http_exchange& exchange, std::size_t bytes) {
  held_bytes_ += bytes - std::exchange(exchange.charged_bytes_, bytes);
}

// An answer of any length can go through a server that holds little else.
bool http_server::has_room(const http_exchange& exchange, std::size_t bytes) const {
  return bytes <= small_body_bytes ||
         held_bytes_ - exchange.charged_bytes_ + std::min(bytes, most_body_bytes) <=
             most_held_bytes;
}

bool http_server::begin(client& from) {
  http_exchange& exchange = *from.exchange;
  const std::string length(exchange.header("Content-Length").value_or("0"));
  const bool is_too_long = std::strtoull(length.c_str(), nullptr, 10) > most_body_bytes;
  if (auto refusal = on_.screen(exchange); refusal || is_too_long) {
    exchange.respond(refusal ? *std::move(refusal) : body_is_too_long());
  }
  // A response before the body closes the connection, and a client that is still sending may then
  // never read it. So unless it waits for leave to send, the body is passed over first.
  return !exchange.response_ || !exchange.header("Expect") || send_response(from);
}

void http_server::take_part_of_body(http_exchange& exchange, std::string_view part) {
  const std::size_t length = exchange.body.size() + part.size();
  if (exchange.response_) {
    return;
  }
  if (length > most_body_bytes) {
    exchange.respond(body_is_too_long());
  } else if (!has_room(exchange, length)) {
    exchange.respond(server_is_full());
  } else {
    exchange.body += part;
    charge(exchange, length);
  }
}

bool http_server::complete(client& from) {
  http_exchange& exchange = *from.exchange;
  exchange.is_complete_ = true;
  if (!exchange.response_) {
    on_.handle(exchange);
  }
  if (!exchange.response_ && hung_up_.contains(&from)) {
    give_up(exchange);
  }
  set_waiting_for(from, exchange.response_ && exchange.stream_ != http_exchange::stream_life::open);
  if (exchange.response_) {
    return send_response(from);
  }
  exchange.is_suspended_ = true;
  MHD_suspend_connection(exchange.connection_);
  return true;
}

ssize_t http_server::read_stream(client& to, std::span<char> room) {
  http_exchange& exchange = *to.exchange;
  if (exchange.stream_ == http_exchange::stream_life::open && hung_up_.contains(&to)) {
    give_up(exchange);
  }
  std::string& written = exchange.response_->body;
  const std::size_t count = written.copy(room.data(), room.size(), exchange.sent_bytes_);
  const bool is_open = exchange.stream_ == http_exchange::stream_life::open;
  exchange.sent_bytes_ += count;
  if (exchange.sent_bytes_ == written.size() && count > 0) {
    written.clear();
    written.shrink_to_fit();
    exchange.sent_bytes_ = 0;
    charge(exchange, exchange.body.size());
    if (is_open) {
      exchange.on_caught_up();
    }
  }
  if (count == 0 && !is_open) {
    set_waiting_for(to, true);
    return MHD_CONTENT_READER_END_OF_STREAM;
  }
  if (count == 0) {
    exchange.is_suspended_ = true;
    MHD_suspend_connection(exchange.connection_);
  }
  return static_cast<ssize_t>(count);
}

bool http_server::send_response(client& to) {
  http_exchange& exchange = *to.exchange;
  http_response& response = *exchange.response_;
  MHD_Response* made =
      exchange.stream_ == http_exchange::stream_life::none
          ? MHD_create_response_from_buffer(response.body.size(), response.body.data(),
                                            MHD_RESPMEM_PERSISTENT)
          : MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, small_body_bytes,
                                              callbacks::stream_wanted, &to, nullptr);
  if (made == nullptr) {
    return false;
  }
  MHD_add_response_header(made, "Content-Type", response.type);
  MHD_add_response_header(made, "X-Content-Type-Options", "nosniff");
  for (const auto& [name, value] : response.headers) {
    MHD_add_response_header(made, name, value.c_str());
  }
  const bool is_queued = MHD_queue_response(exchange.connection_, response.status, made) == MHD_YES;
  MHD_destroy_response(made);
  return is_queued;
}

void http_server::end_exchange(client& from) {
  if (from.exchange) {
    if (from.exchange->stream_ == http_exchange::stream_life::open) {
      from.exchange->on_gone();
    }
    unsent_ -= from.exchange->response_ ? 1 : 0;
    charge(*from.exchange, 0);
    from.exchange.reset();
  }
}

}  // namespace spillway::control
