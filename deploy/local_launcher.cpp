#include "deploy/local_launcher.hpp"

#include "deploy/generation.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::deploy {
namespace {

json run_generations(invocation& run, stop_requests& requests, launch_observer& observer) {
  while (!run.is_complete()) {
    generation::outcome last = generation(run, requests, observer).live();
    if (!last.met) {
      return std::move(last.report);
    }
    try {
      run.recover(*last.met, last.died);
    } catch (const std::exception& error) {
      mark_failed(last.report, explain(error));
      return std::move(last.report);
    }
  }
  return run.report(run_status::done);
}

}  // namespace

run_outcome launch_locally(invocation& run, launch_observer& observer) {
  stop_requests requests(observer);
  json report = run_generations(run, requests, observer);
  run.conclude(report);
  observer.concluded(report, run.folder().path());
  const bool interrupted = requests.wants_stop() || report.at("status") == "interrupted";
  return {std::move(report), interrupted ? requests.signal() : 0};
}

}  // namespace spillway::deploy
