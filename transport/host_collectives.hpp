#pragma once

#include <functional>
#include <vector>

#include "transport/collectives.hpp"
#include "transport/switchboard.hpp"

namespace spillway::transport {

/// Collectives on host memory. Each is a series of exchanges in which every replica sends every
/// other a piece, so calls that disagree are found by all, and little is ever in flight.
class host_collectives final : public collectives {
 public:
  struct membership {
    std::size_t group = 0;
    int replica = 0;
    /// The node of each replica.
    std::vector<int> ranks;
    std::chrono::milliseconds patience = collective_patience;
    /// Called with true before a wait that is more than a moment, and with false after it.
    std::function<void(bool)> on_waiting = [](bool) {};
    /// Whether large sums may go through memory that all replicas map, if they are on one host.
    bool may_share_memory = true;
  };

  /// `board` must outlive it.
  host_collectives(switchboard& board, membership own);

  /// Adds in the order of the replicas.
  void all_reduce(const std::string& call, const gpu::buffer& values, summand type) override;
  void all_gather(const std::string& call, const gpu::buffer& part,
                  const gpu::buffer& whole) override;
  void broadcast(const std::string& call, const gpu::buffer& values, int root) override;

  /// Any replica that still expects a call of this turn gets an error at once.
  void end_turn();

 private:
  [[nodiscard]] int replicas() const { return static_cast<int>(own_.ranks.size()); }
  void send(int to, const std::string& call, gpu::buffer data, std::uint64_t lends = 0,
            std::uint64_t fills = 0);
  void send_to_others(const std::string& call, const gpu::buffer& data);
  gpu::buffer take(int from, const std::string& call, std::size_t bytes);
  std::optional<collective_piece> await(int from);
  /// Replaces `own_part` with the sum of every replica's, and `copy` too if it is given.
  void add_up(const gpu::buffer& own_part, summand type,
              const std::function<gpu::buffer(int)>& part_of_other,
              std::byte* copy = nullptr) const;
  void reduce_in_chunks(const std::string& call, const gpu::buffer& values, summand type);
  /// The first time, every replica must ask, and all get the same answer.
  bool all_share_memory(const std::string& call);
  void reduce_through_staging(const std::string& call, const gpu::buffer& values, summand type);
  /// Gives `own_part` to every other replica, and puts theirs in `places`, by replica.
  void spread(const std::string& call, const gpu::buffer& own_part,
              const std::vector<gpu::buffer>& places);

  switchboard& board_;
  membership own_;
  std::vector<int> others_;
  std::uint64_t turn_ = 0;
  /// Every replica's staging area, or none if one is out of another's reach. Unset until needed.
  std::optional<std::vector<gpu::buffer>> staging_;
};

}  // namespace spillway::transport
