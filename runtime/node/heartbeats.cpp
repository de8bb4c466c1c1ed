#include "runtime/node/heartbeats.hpp"

#include <utility>

#include "gpu/host/thread_tuning.hpp"

namespace spillway {
namespace {

/// A smaller message holds heartbeats up for too short a time to matter.
constexpr std::uint64_t announced_bytes = std::uint64_t{8} << 20;

}  // namespace

heartbeats::heartbeats(int rank, int nodes, duration timeout, outside world)
    : rank_(rank),
      interval_(silence_watch::interval_for(timeout)),
      world_(std::move(world)),
      watch_(nodes, timeout),
      written_to_(nodes) {}

void heartbeats::start() {
  thread_ = std::thread([this] { beat(); });
}

void heartbeats::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    stop_asked_.notify_one();
  }
  if (thread_.joinable()) {
    thread_.join();
  }
}

void heartbeats::about_to_send(int peer, const transport::message& outgoing) {
  std::uint64_t bytes = outgoing.header.size() * sizeof(std::uint64_t);
  for (const gpu::buffer& each : outgoing.buffers) {
    bytes += each.size;
  }
  {
    const std::scoped_lock lock(mutex_);
    written_to_[peer] = true;
    watch_.expect_transfer(peer, bytes);
  }
  if (bytes >= announced_bytes) {
    world_.send(peer, {.bytes_following = bytes});
  }
}

void heartbeats::began_receiving() {
  const std::scoped_lock lock(mutex_);
  receiving_ = true;
}

void heartbeats::received(int peer, std::uint64_t bytes_following) {
  const std::scoped_lock lock(mutex_);
  receiving_ = false;
  has_received_ = true;
  watch_.heard(peer);
  watch_.expect_transfer(peer, bytes_following);
}

void heartbeats::beat() {
  gpu::name_thread("heartbeats");
  std::unique_lock lock(mutex_);
  while (!stop_asked_.wait_for(lock, interval_, [this] { return stopping_; })) {
    watch_.heard(rank_);
    const bool held_up = !std::exchange(has_received_, false) && receiving_;
    const std::vector<int> silent = held_up ? std::vector<int>() : watch_.tick();
    const std::vector<bool> written_to =
        std::exchange(written_to_, std::vector<bool>(written_to_.size()));
    lock.unlock();
    for (int peer = 0; peer < std::ssize(written_to); ++peer) {
      if (peer != rank_ && !written_to[peer]) {
        world_.send(peer, {});
      }
    }
    for (const int peer : silent) {
      world_.fell_silent(peer);
    }
    lock.lock();
  }
}

}  // namespace spillway
