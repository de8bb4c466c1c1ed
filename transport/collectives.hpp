#pragma once

#include <chrono>
#include <string>

#include "gpu/buffer.hpp"
#include "transport/summation.hpp"

namespace spillway::transport {

/// How long a replica waits for another that is alive and has not yet made the same call.
inline constexpr std::chrono::milliseconds collective_patience = std::chrono::minutes(10);

/// One replica's end of the calls that a group makes together. Every replica gets the same bytes.
/// A call returns once the buffers are the caller's again, or throws std::runtime_error.
///
/// `call` describes it to the user, as in "all_reduce of float32 [8]". Replicas whose descriptions
/// are equal must pass equal sizes, types and roots.
class collectives {
 public:
  virtual ~collectives() = default;

  virtual void all_reduce(const std::string& call, const gpu::buffer& values, summand type) = 0;
  /// `whole` has room for every replica's part.
  virtual void all_gather(const std::string& call, const gpu::buffer& part,
                          const gpu::buffer& whole) = 0;
  virtual void broadcast(const std::string& call, const gpu::buffer& values, int root) = 0;
};

}  // namespace spillway::transport
