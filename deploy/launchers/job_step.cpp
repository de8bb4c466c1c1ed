#include "deploy/launchers/job_step.hpp"

#include <array>
#include <cstdlib>
#include <spillway/error.hpp>

#include "runtime/host/whole_file.hpp"

namespace spillway::deploy {
namespace {

const std::filesystem::path& checked_out(const launch_request& request) {
  if (const auto refusal = make_outline(request.source->stages, request.source->changes).refusal) {
    throw pipeline_error(*refusal);
  }
  return request.out;
}

std::optional<int> number_in(const char* variable) {
  const char* const text = std::getenv(variable);
  return text != nullptr ? std::optional(static_cast<int>(std::strtol(text, nullptr, 10)))
                         : std::nullopt;
}

}  // namespace

claimed_folder::claimed_folder(launch_request& request)
    : folder_(checked_out(request), request.resume), earlier_report_time_(report_time()) {
  request.out = folder_.path();
  folder_.release();
}

std::filesystem::file_time_type claimed_folder::report_time() const {
  std::error_code absent;
  return last_write_time(run_folder::report_file(folder_.path()), absent);
}

int claimed_folder::exit_status(const stop_requests& requests, int otherwise) const {
  const json report =
      json::parse(read_whole(run_folder::report_file(folder_.path())).value_or(""), nullptr, false);
  const std::string status =
      report.is_object() && report_time() != earlier_report_time_ ? report.value("status", "") : "";
  if (status == "done" || (status == "failed" && !requests.wants_stop())) {
    return status == "done" ? 0 : 1;
  }
  if (requests.signal() != 0 || status == "interrupted") {
    return 128 + (requests.signal() != 0 ? requests.signal() : SIGTERM);
  }
  return otherwise;
}

int run_job_step(const command_words& words, const claimed_folder& folder,
                 launch_observer& observer) {
  stop_requests requests(observer);
  child_program step(words);
  bool draining = false;
  while (!step.status() && !requests.wants_stop()) {
    requests.wait(control_channel::clock::time_point::max());
    // Both would end their tasks at once on SIGINT or SIGTERM.
    if (requests.signal() != 0 && !std::exchange(draining, true)) {
      step.send_signal(SIGUSR1);
    }
  }
  const int status = step.status().value_or(1);
  return folder.exit_status(requests, status == 0 || status == 2 ? status : 1);
}

std::optional<member_place> place_under(const std::string& via) {
  struct variables {
    std::string_view via;
    const char* rank;
    const char* nodes;
  };
  constexpr auto known =
      std::to_array<variables>({{"slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                {"mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                {"mpi", "PMI_RANK", "PMI_SIZE"},
                                {"kubernetes", "JOB_COMPLETION_INDEX", ""}});
  for (const variables& each : known) {
    if (const auto rank = number_in(each.rank); rank && each.via == via) {
      return member_place{*rank, number_in(each.nodes).value_or(0)};
    }
  }
  return std::nullopt;
}

}  // namespace spillway::deploy
