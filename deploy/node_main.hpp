#pragma once

#include <sys/types.h>

#include "deploy/control_channel.hpp"
#include "deploy/run_folder.hpp"
#include "runtime/node/node.hpp"

namespace spillway::deploy {

/// The whole life of a node's process, which leads a process group and has no other thread yet.
/// If `launcher` dies, the group ends at once.
[[noreturn]] void node_main(const plan& planned, const node_settings& settings,
                            const run_folder& folder, control_channel& channel, pid_t launcher);

}  // namespace spillway::deploy
