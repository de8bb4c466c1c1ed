#pragma once

#include <deque>
#include <functional>
#include <spillway/task.hpp>
#include <vector>

#include "runtime/data/time.hpp"
#include "runtime/workers/attachments.hpp"

namespace spillway::workers {

/// The other end has gone, or the wait for it has run out.
struct channel_broken {
  bool timed_out = false;
};

/// One end of a stream socket between two processes of a node. A message is a MessagePack map with
/// its attachments. One thread may write while another reads.
class channel {
 public:
  /// How much longer the other end may take.
  using patience = std::function<duration()>;

  explicit channel(descriptor socket) : socket_(std::move(socket)) {}
  /// Two ends that programs which are executed do not inherit.
  static std::pair<descriptor, descriptor> make_ends();

  /// These three throw channel_broken. What is posted may be kept until the next `send`.
  void post(const json& message, attachments&& beside = {}, const patience& left = {});
  void send(const json& message, attachments&& beside = {}, const patience& left = {});
  json receive(attachments& beside, const patience& left = {});
  /// Sends what has been posted.
  void flush(const patience& left = {});

  /// From any thread. What has arrived can still be read.
  void break_off();
  [[nodiscard]] int socket() const { return socket_.get(); }

 private:
  void await(short event, const patience& left) const;
  void send_files(std::span<const int> files, const patience& left);
  void read(void* to, std::size_t size, const patience& left);
  void read_files(attachments& beside, const patience& left);

  descriptor socket_;
  std::deque<gpu::buffer> outbox_;
};

}  // namespace spillway::workers
