#pragma once

#include <mutex>

#include "gpu/host/shared_block.hpp"
#include "runtime/workers/borrower.hpp"

// A worker's ways to its node.
namespace spillway::workers {

/// The control channel, and what else all the worker's threads share. It is never destroyed.
class node_link {
 public:
  explicit node_link(descriptor control) : control_(std::move(control)) {}

  borrower& loans() { return loans_; }
  /// For the main thread: waits for the node to open another channel.
  descriptor next_channel();
  /// From any thread.
  void tell(const json& news, attachments&& beside = {});
  void tell_releases();

 private:
  borrower loans_;
  channel control_;
  std::mutex sending_;
};

/// The channel of a thread that takes calls. The process ends if the node has gone.
class node_line {
 public:
  /// Makes a call, and returns its `done`, with what goes beside that.
  using call_handler = std::function<json(json& call, attachments& received, attachments& beside)>;

  node_line(node_link& node, descriptor socket, call_handler handle);
  /// The calling thread's. Throws std::logic_error if it takes no calls.
  static node_line& current();

  [[noreturn]] void serve();
  /// It leaves with the next question, or when the call is done.
  void note(const json& message, attachments&& beside = {});
  /// The same, for an output's name and task. Those in a row make one note.
  void note_emission(attachments&& emission);
  void flush();
  /// Throws what the node met with.
  json ask(const json& question, attachments& received, attachments&& beside = {});
  json ask(const json& question);
  /// As `borrower::accept_memory`.
  std::shared_ptr<std::byte> borrow(std::size_t bytes, bool shared, bool counted);

 private:
  json next_answer(attachments& received);
  void post_emissions();

  node_link& node_;
  channel link_;
  call_handler handle_;
  attachments emissions_;
  std::size_t emission_count_ = 0;
};

}  // namespace spillway::workers
