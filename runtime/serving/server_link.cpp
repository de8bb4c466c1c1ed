#include "runtime/serving/server_link.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <nlohmann/json.hpp>

#include "gpu/host/thread_tuning.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/serving/frame_reader.hpp"
#include "runtime/serving/inference_request.hpp"
#include "runtime/serving/openai_request.hpp"
#include "runtime/serving/reply_content.hpp"

namespace spillway {
namespace {

constexpr std::size_t most_arrived_bytes = std::size_t{256} << 20;

void send_whole(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) {
      return;
    }
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

}  // namespace

void server_link::disconnect() {
  if (reader_.joinable()) {
    shutdown(socket_.get(), SHUT_RDWR);
    {
      const std::scoped_lock lock(arriving_);
      closing_ = true;
    }
    taken_.notify_one();
    reader_.join();
    arrivals_.clear();
    arrived_bytes_ = 0;
    closing_ = taker_sleeps_ = false;
  }
}

void server_link::connect(const std::string& address, std::function<void()> wake) {
  wake_ = std::move(wake);
  descriptor made(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"));
  sockaddr_un server{};
  address.copy(reinterpret_cast<char*>(&server), sizeof(server));
  checked(::connect(made.get(), reinterpret_cast<const sockaddr*>(&server), address.size()),
          "reach the HTTP server");
  const link_frame greeting{.number = position_};
  send_whole(made.get(), {reinterpret_cast<const char*>(&greeting), sizeof(greeting)});
  {
    const std::scoped_lock lock(sending_);
    socket_ = std::move(made);
  }
  reader_ = std::thread([this] { read_requests(); });
}

void server_link::read_requests() {
  gpu::name_thread("requests");
  gpu::prefer_quick_wakeups();
  frame_reader frames;
  const auto receive = [this](const link_frame& frame, std::string body) { accept(frame, body); };
  while (frames.read(socket_.get(), receive) != frame_reader::outcome::ended) {
    std::unique_lock lock(arriving_);
    if (!arrivals_.empty() && std::exchange(taker_sleeps_, false)) {
      lock.unlock();
      wake_();
      lock.lock();
    }
    taken_.wait(lock, [this] {
      return closing_ || (arrivals_.size() < model_.queue && arrived_bytes_ < most_arrived_bytes);
    });
  }
}

void server_link::accept(const link_frame& frame, std::string_view body) {
  try {
    const auto read = model_.speaks_openai ? read_openai_request : read_request;
    arrival next{read(model_, position_, frame, body),
                 std::chrono::steady_clock::time_point(duration(frame.received_ns))};
    const std::scoped_lock lock(arriving_);
    arrivals_.push_back(std::move(next));
    arrived_bytes_ += body.size();
  } catch (const unanswerable& refusal) {
    send(std::array{error_reply(frame.number, refusal.status, refusal.what())});
  } catch (const std::invalid_argument& mistake) {
    send(std::array{error_reply(frame.number, 400, mistake.what())});
  } catch (const std::exception& error) {
    send(std::array{error_reply(frame.number, 500, explain(error))});
  }
}

std::deque<server_link::arrival> server_link::take() {
  const std::scoped_lock lock(arriving_);
  taker_sleeps_ = arrivals_.empty();
  arrived_bytes_ = 0;
  taken_.notify_one();
  return std::exchange(arrivals_, {});
}

void server_link::send(std::span<const framed_reply> replies) {
  constexpr std::size_t worth_copying = std::size_t{16} << 10;
  std::string joined;
  const std::scoped_lock lock(sending_);
  for (const framed_reply& reply : replies) {
    link_frame frame = reply.frame;
    frame.body_bytes = reply.body.size();
    joined.append(reinterpret_cast<const char*>(&frame), sizeof(frame));
    if (reply.body.size() <= worth_copying) {
      joined += reply.body;
    } else {
      send_whole(socket_.get(), std::exchange(joined, {}));
      send_whole(socket_.get(), reply.body);
    }
  }
  send_whole(socket_.get(), joined);
}

}  // namespace spillway
