#pragma once

#include "runtime/workers/worker_source.hpp"

namespace spillway::workers {

/// An instance that has each of its calls made in a worker process. The worker of a stage that
/// keeps no state is replaced when it dies. The references must outlive it.
std::unique_ptr<detail::any_stage> make_proxy(const planned_stage& planned, worker_source& source);

}  // namespace spillway::workers
