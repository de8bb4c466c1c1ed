#include "runtime/node/heartbeats.hpp"

#include <utility>

#include "gpu/host/thread_tuning.hpp"

namespace spillway {
namespace {

/// A smaller message holds heartbeats up for too short a time to matter.
constexpr std::uint64_t announced_bytes = std::uint64_t{8} << 20;

}  // namespace

heartbeats::heartbeats(int rank, int nodes, duration timeout, outside world)
    : interval_(silence_watch::interval_for(timeout)),
      world_(std::move(world)),
      watch_(nodes, timeout),
      written_to_(nodes),
      in_use_(nodes, rank == 0) {
  in_use_[0] = rank != 0;
}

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
    written_to_[peer] = in_use_[peer] = true;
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
  has_received_ = in_use_[peer] = true;
  watch_.heard(peer);
  watch_.expect_transfer(peer, bytes_following);
}

void heartbeats::beat() {
  gpu::name_thread("heartbeats");
  std::unique_lock lock(mutex_);
  while (!stop_asked_.wait_for(lock, interval_, [this] { return stopping_; })) {
    std::vector<int> owed;
    for (int peer = 0; peer < std::ssize(in_use_); ++peer) {
      if (!in_use_[peer]) {
        watch_.heard(peer);
      } else if (!written_to_[peer]) {
        owed.push_back(peer);
      }
      written_to_[peer] = false;
    }
    const bool held_up = !std::exchange(has_received_, false) && receiving_;
    const std::vector<int> silent = held_up ? std::vector<int>() : watch_.tick();
    lock.unlock();
    for (const int peer : owed) {
      world_.send(peer, {});
    }
    for (const int peer : silent) {
      world_.fell_silent(peer);
    }
    lock.lock();
  }
}

}  // namespace spillway
