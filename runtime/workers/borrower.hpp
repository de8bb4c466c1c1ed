#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "runtime/workers/channel.hpp"
#include "runtime/workers/shared_memory.hpp"

namespace spillway::workers {

/// A worker's side of the memory that its node lends it. Safe from any thread. It must outlive
/// every tensor.
class borrower {
 public:
  /// What `lender::lend` described. It is copied when written to.
  tensor accept(attachments& beside);
  task accept_task(attachments& beside);
  /// What `lender::grant` described. If no memory came with it, this is null but holds the loan.
  std::shared_ptr<std::byte> accept_memory(const json& described, attachments& beside);
  /// `own`, which repays such a grant when it is freed or emitted.
  static tensor charge_to(const std::shared_ptr<std::byte>& grant, const tensor& own);

  /// For `lender::take`. What lies in a loan is not copied.
  static void describe(const tensor& sent, attachments& beside);
  static void describe(const task& sent, attachments& beside, const batch& inputs);

  /// Posts a `release` of the loans that have ended since the last, if any have.
  void post_releases(channel& link);

 private:
  struct loan;
  /// For writing. `reused` is the serial of a segment that is likely to come again, or else 0.
  std::shared_ptr<mapping> map_for_writing(const descriptor& file, std::size_t size,
                                           std::uint64_t reused);

  std::mutex mutex_;
  /// Each loan's number, and how often it has been described.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ended_;
  /// By serial, oldest first. Mapping a page again takes longer than filling it.
  std::vector<std::pair<std::uint64_t, std::shared_ptr<mapping>>> kept_;
  std::size_t kept_bytes_ = 0;
};

}  // namespace spillway::workers
