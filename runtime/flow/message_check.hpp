#pragma once

#include "runtime/flow/flow_message.hpp"

namespace spillway {

/// Throws std::runtime_error if the plan gives `sender` no reason to say this to `receiver`. The
/// numbers of its stages and outputs are already known to be in range.
void expect_fit(const flow_message& said, const plan& planned, int sender, int receiver);

}  // namespace spillway
