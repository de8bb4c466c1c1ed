#pragma once

#include <memory>

#include "runtime/jobs/job_setup.hpp"
#include "runtime/pipeline/description.hpp"

namespace spillway {

/// The stages that a `[jobs]` table stands for: one admits gangs, one takes their steps, and one
/// brings word of their progress back to the first.
inline constexpr const char* admitting_stage = "jobs";
inline constexpr const char* gang_stage = "gangs";
inline constexpr const char* progress_stage = "gang-progress";

/// Reads the table and its trace, and adds those stages. Null if there is no such table.
std::shared_ptr<job_setup> add_job_stages(detail::description& described);
/// Completes the setup once the stages have their seats. Refuses a job that can never fit.
void seat_jobs(job_setup& setup, const plan& planned);

}  // namespace spillway
