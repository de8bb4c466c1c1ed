#pragma once

#include <string>
#include <vector>

#include "runtime/cluster/peer_message.hpp"
#include "runtime/pipeline/plan.hpp"
#include "transport/messenger.hpp"

namespace spillway {

/// Turns peers' messages into Cap'n Proto headers with tensors beside them, and back. Safe to use
/// from several threads.
class wire_codec {
 public:
  /// `planned` must outlive the codec.
  explicit wire_codec(const plan& planned);

  [[nodiscard]] transport::message encode(const peer_message& outgoing) const;
  /// Throws std::runtime_error if the message is malformed or does not fit the plan.
  [[nodiscard]] peer_message decode(const transport::message& incoming) const;

 private:
  const plan& plan_;
  /// The stages' lasting names, by stage_id.
  std::vector<const std::string*> names_;
};

}  // namespace spillway
