#include "runtime/journal/journal_writer.hpp"

#include "gpu/host/thread_tuning.hpp"

namespace spillway {

journal_writer::journal_writer(const std::filesystem::path& run_folder, const plan& planned,
                               listener on)
    : journal_(std::in_place, run_folder, planned),
      on_(std::move(on)),
      thread_([this] { write(); }) {}

void journal_writer::submit(commit epoch) {
  const std::scoped_lock lock(mutex_);
  waiting_.push_back(std::move(epoch));
  changed_.notify_one();
}

std::optional<std::string> journal_writer::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) {
    thread_.join();
  }
  journal_.reset();
  return failure_;
}

std::optional<commit> journal_writer::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
  if (waiting_.empty()) {
    return std::nullopt;
  }
  commit epoch = std::move(waiting_.front());
  waiting_.pop_front();
  return epoch;
}

void journal_writer::write() {
  gpu::name_thread("journal");
  try {
    while (const std::optional<commit> epoch = next()) {
      journal_->record(*epoch);
      on_.durable(epoch->part);
    }
  } catch (const std::exception& error) {
    failure_ = error.what();
    on_.failed(*failure_);
  }
}

}  // namespace spillway
