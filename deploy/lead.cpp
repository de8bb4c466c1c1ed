#include "deploy/lead.hpp"

#include "deploy/generation.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::deploy {
namespace {

json run_generations(invocation& run, const generation::surroundings& around) {
  while (!run.is_complete()) {
    generation::outcome last = generation(run, around).live();
    const bool regroups =
        last.report.at("status") == "interrupted" && around.requests.signal() == 0;
    if (!last.met && !regroups) {
      return std::move(last.report);
    }
    try {
      if (last.met) {
        run.recover(*last.met, last.died);
      } else {
        run.carry_on(std::move(last.figures));
      }
      around.members.change(run);
    } catch (const std::exception& error) {
      mark_failed(last.report, explain(error));
      return std::move(last.report);
    }
  }
  return run.report(run_status::done);
}

std::vector<network_interface> interfaces_for(const lead_settings& settings) {
  if (!settings.interface.empty()) {
    return {interface_named(settings.interface)};
  }
  if (settings.launched) {
    return settings.nodes > 1 ? outward_interfaces() : std::vector{loopback_interface()};
  }
  // A sandbox may have none, and a run of one node needs none.
  std::vector<network_interface> loopback = usable_interfaces();
  std::erase_if(loopback, [](const network_interface& each) { return !each.is_loopback; });
  return loopback;
}

dismissal dismissal_after(const run_outcome& ended) {
  return ended.signal != 0          ? dismissal::interrupted
         : ended.exit_status() == 0 ? dismissal::done
                                    : dismissal::failed;
}

}  // namespace

int run_outcome::exit_status() const {
  return signal != 0 ? 128 + signal : report.at("status") == "done" ? 0 : 1;
}

run_outcome lead_run(const pipeline_source& source, const lead_settings& settings,
                     launch_observer& observer) {
  const std::vector<network_interface> interfaces = interfaces_for(settings);
  const auto plan_for = [&](roster& nodes) {
    return nodes.plan_for(source.stages, source.changes);
  };
  roster nodes(settings.launched ? 1 : settings.nodes, settings.cores, settings.memory_cap_bytes);
  // Where it can be, a pipeline is refused before there is a folder.
  std::optional<plan> planned = settings.launched ? std::nullopt : std::optional(plan_for(nodes));
  run_folder folder(settings.out, settings.resume || settings.claimed);
  stop_requests requests(observer, settings.launcher);
  membership members(interfaces, folder.path(), source, settings.nodes, observer);
  if (!planned) {
    if (settings.launcher != nullptr) {
      settings.launcher->send(control_kind::invitation, members.invite().text());
    }
    members.gather(nodes, requests, settings.start_timeout);
    if (requests.signal() != 0) {
      members.dismiss_all(dismissal::interrupted);
      return {nullptr, requests.signal()};
    }
    planned = plan_for(nodes);
  }

  invocation run(*std::move(planned), std::move(nodes), folder,
                 {.resume = settings.resume,
                  .node_timeout = settings.node_timeout,
                  .plan_again = plan_for,
                  .notify = [&](const std::string& line) { observer.notice({}, line); }});
  json report = run_generations(
      run, {requests, members, observer, settings.launched || settings.tags_stages});
  run.conclude(report);
  const bool interrupted = requests.wants_stop() || report.at("status") == "interrupted";
  run_outcome ended{std::move(report), interrupted ? requests.signal() : 0};
  members.dismiss_all(dismissal_after(ended));
  observer.concluded(ended.report, folder.path());
  return ended;
}

}  // namespace spillway::deploy
