#pragma once

#include "runtime/host/descriptor.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway::workers {

/// The whole life of a worker process, which holds instances of one stage on one device.
[[noreturn]] void worker_main(const plan& planned, int rank, stage_id stage, device_id device,
                              descriptor control);

}  // namespace spillway::workers
