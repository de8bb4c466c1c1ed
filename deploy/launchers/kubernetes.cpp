#include <fmt/format.h>

#include <set>
#include <spillway/error.hpp>

#include "deploy/launchers/kubernetes_manifests.hpp"
#include "deploy/stop_requests.hpp"

namespace spillway::deploy {
namespace {

using namespace std::chrono_literals;

json field_of(const json& object, const char* pointer) {
  return object.value(json::json_pointer(pointer), json());
}

/// Follows a Job through kubectl. The Job and its pods end with this.
class attached_pods {
 public:
  attached_pods(command_words kubectl, std::string name, launch_observer& observer)
      : kubectl_(std::move(kubectl)),
        name_(std::move(name)),
        observer_(observer),
        in_case_(removal()) {}

  int follow(stop_requests& requests) {
    std::optional<int> status;
    while (!status && requests.signal() == 0) {
      const auto look_at = control_channel::clock::now() + 1s;
      status = look();
      while (!status && requests.signal() == 0 && control_channel::clock::now() < look_at) {
        requests.wait(look_at);
      }
    }
    // Deleting the pods gives them SIGTERM, on which the run drains. Its log ends when it has.
    if (status) {
      await_log(requests);
    }
    if (const program_result removed = run_to_end(removal()); removed.status != 0) {
      observer_.notice({}, fmt::format("warning: cannot delete job {}: {}", name_, removed.error));
    }
    await_log(requests);
    return status.value_or(128 + requests.signal());
  }

 private:
  [[nodiscard]] command_words removal() const {
    return kubectl_ + command_words{"delete", "job,service,secret,configmap", name_,
                                    "--ignore-not-found", "--wait=false"};
  }

  void await_log(stop_requests& requests) {
    const auto give_up = control_channel::clock::now() + 3min;
    while (log_ && !log_->status() && !requests.wants_stop() &&
           control_channel::clock::now() < give_up) {
      requests.wait(give_up);
    }
  }

  /// Null if the cluster does not answer.
  json get(const command_words& what) {
    const program_result got = run_to_end(
        kubectl_ +
        command_words{"get", "--output=json", "--ignore-not-found", "--request-timeout=20s"} +
        what);
    if (got.status != 0) {
      tell(got.error.substr(0, got.error.find('\n')));
      return nullptr;
    }
    return got.out.empty() ? json::object() : json::parse(got.out);
  }

  /// The run's exit status, once the Job has ended.
  std::optional<int> look() {
    const json job = get({"job", name_});
    const json pods =
        get({"pods", "--selector=job-name=" + name_, "--sort-by=.metadata.creationTimestamp"});
    if (job.is_null() || pods.is_null()) {
      return std::nullopt;
    }
    if (job.empty()) {
      throw run_error(fmt::format("job {} has been deleted. Carry on with --resume.", name_));
    }
    json lead = json::object();
    for (const json& pod : field_of(pods, "/items")) {
      explain_wait(pod);
      lead = field_of(pod, "/metadata/annotations/batch.kubernetes.io~1job-completion-index") == "0"
                 ? pod
                 : lead;
    }
    const json state = field_of(lead, "/status/containerStatuses/0/state");
    if (state.contains("running") || state.contains("terminated")) {
      show_log(field_of(lead, "/metadata/name"));
    }
    const json code = field_of(lead, "/status/containerStatuses/0/state/terminated/exitCode");
    if (code.is_number() && code <= 2) {
      return code.get<int>();
    }
    for (const json& condition : field_of(job, "/status/conditions")) {
      if (condition.at("status") == "True" && condition.at("type") == "Failed") {
        tell(fmt::format("job {} has failed: {}", name_, condition.value("message", "")));
        return 1;
      }
      if (condition.at("status") == "True" && condition.at("type") == "Complete") {
        return 0;
      }
    }
    return std::nullopt;
  }

  void explain_wait(const json& pod) {
    json why = field_of(pod, "/status/containerStatuses/0/state/waiting/message");
    why = why.is_null() && field_of(pod, "/status/phase") == "Pending"
              ? field_of(pod, "/status/conditions/0/message")
              : why;
    if (why.is_string()) {
      tell("a pod waits: " + why.get<std::string>());
    }
  }

  /// The lead prints what all the nodes do.
  void show_log(const std::string& pod) {
    if (std::exchange(logged_pod_, pod) != pod) {
      log_.emplace(kubectl_ + command_words{"logs", "--follow", pod});
    }
  }

  void tell(const std::string& news) {
    if (told_.insert(news).second) {
      observer_.notice({}, news);
    }
  }

  command_words kubectl_;
  std::string name_;
  launch_observer& observer_;
  last_resort in_case_;
  std::set<std::string> told_;
  std::string logged_pod_;
  std::optional<child_program> log_;
};

std::string describe_manifests(launch_request request) {
  return make_kubernetes_job(std::move(request)).yaml;
}

int launch_on_kubernetes(launch_request request, launch_observer& observer) {
  const command_words kubectl = command_words{"kubectl"} + request.target.passed;
  const bool detach = request.target.detach;
  const kubernetes_job job = make_kubernetes_job(std::move(request));
  for (const std::string& path : job.left_out) {
    observer.notice(
        {}, fmt::format("{} is not sent along, so the image or the volume must have it", path));
  }
  stop_requests requests(observer);
  // Applying it again would change the token under a live run.
  if (!run_to_end(kubectl +
                  command_words{"get", "job", job.name, "--ignore-not-found", "--output=name"})
           .out.empty()) {
    throw pipeline_error(fmt::format(
        "job {0} has this run folder. Name another, or if it has ended: kubectl delete job {0}",
        job.name));
  }
  // First on trial, so that nothing is left of a job that is refused.
  for (const char* dry_run : {"--dry-run=server", "--dry-run=none"}) {
    const program_result applied =
        run_to_end(kubectl + command_words{"apply", dry_run, "--filename=-"}, job.yaml);
    if (applied.status != 0) {
      throw pipeline_error("Kubernetes did not take the job:\n" +
                           applied.error.substr(0, applied.error.find_last_not_of('\n') + 1));
    }
  }
  observer.notice({}, fmt::format("started job {}, with the run folder {} on the volume {}",
                                  job.name, job.out, job.volume));
  if (detach) {
    write_all(STDOUT_FILENO, job.name + '\n');
    return 0;
  }
  return attached_pods(kubectl, job.name, observer).follow(requests);
}

}  // namespace

const launcher kubernetes_launcher{describe_manifests, launch_on_kubernetes};

}  // namespace spillway::deploy
