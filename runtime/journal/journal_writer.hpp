#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/journal/journal.hpp"

namespace spillway {

/// The thread that records commits, in order. A part has at most one waiting, which bounds them.
class journal_writer {
 public:
  /// Called on the writer's thread.
  struct listener {
    std::function<void(stage_id part)> durable;
    /// At most once. Nothing is recorded afterwards.
    std::function<void(const std::string& cause)> failed;
  };

  /// Throws what opening a journal does. `planned` must outlive it.
  journal_writer(const std::filesystem::path& run_folder, const plan& planned, listener on);
  journal_writer(const journal_writer&) = delete;
  journal_writer& operator=(const journal_writer&) = delete;
  ~journal_writer() { close(); }

  /// From any thread. Never waits for the disk.
  void submit(commit epoch);
  /// Records what has been submitted, and closes the journal. Returns why that failed, if it did.
  std::optional<std::string> close();

 private:
  std::optional<commit> next();
  void write();

  std::optional<journal> journal_;
  listener on_;
  std::optional<std::string> failure_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<commit> waiting_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace spillway
