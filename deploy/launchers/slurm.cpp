#include <fmt/format.h>

#include <cstdlib>
#include <spillway/error.hpp>

#include "deploy/growing_file.hpp"
#include "deploy/launchers/host_list.hpp"
#include "deploy/launchers/job_step.hpp"

namespace spillway::deploy {
namespace {

using namespace std::chrono_literals;

bool is_in_allocation() { return std::getenv("SLURM_JOB_ID") != nullptr; }

void add_flag(command_words& to, const std::string& name, const std::string& value) {
  if (!value.empty() && value != "0") {
    to.push_back(name + '=' + value);
  }
}

command_words resource_flags(const launch_request& request, const std::vector<std::string>& hosts) {
  command_words flags{fmt::format("--nodes={}", request.nodes), "--ntasks-per-node=1", "--no-kill"};
  add_flag(flags, "--nodelist", fmt::to_string(fmt::join(hosts, ",")));
  add_flag(flags, "--cpus-per-task", std::to_string(request.cores));
  add_flag(flags, "--gpus-per-node", std::to_string(request.target.gpus));
  add_flag(flags, "--mem",
           std::to_string((request.target.host_memory_bytes + (1 << 20) - 1) >> 20));
  return flags;
}

command_words srun_words(launch_request& request) {
  const launch_target& target = request.target;
  if (!target.partition.empty() || !target.time_limit.empty() || target.detach) {
    throw pipeline_error(
        "--partition, --time and --detach are for submitting a job, and this is inside one "
        "already");
  }
  const char* const allocated = std::getenv("SLURM_JOB_NODELIST");
  const auto hosts = target.hosts.empty()
                         ? request.take_hosts(expand_hosts(allocated != nullptr ? allocated : "",
                                                           "SLURM_JOB_NODELIST"),
                                              "the allocation")
                         : request.take_hosts(target.hosts, "the list of hosts");
  // The run, and not Slurm, decides what the end of one node means.
  return command_words{"srun", fmt::format("--ntasks={}", request.nodes)} +
         resource_flags(request, hosts) +
         command_words{"--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none",
                       "--export=ALL"} +
         target.passed + request.member_words();
}

/// Slurm expands % in these, unless they have a backslash, which it then takes for an escape.
std::string as_output_pattern(const std::string& path) {
  const char special = path.find('\\') != std::string::npos ? '\\' : '%';
  std::string pattern;
  for (const char letter : path) {
    pattern.append(letter == special ? 2 : 1, letter);
  }
  return pattern;
}

std::filesystem::path job_output(const launch_request& request, output_stream stream) {
  return request.out / (stream == output_stream::out ? "nodes/slurm.out" : "nodes/slurm.err");
}

command_words sbatch_words(launch_request& request) {
  const launch_target& target = request.target;
  const auto hosts =
      target.hosts.empty() ? target.hosts : request.take_hosts(target.hosts, "the list of hosts");
  request.nodes = std::max(request.nodes, 1);
  const std::string name = request.is_program() ? "spillway" : request.source->file.stem().string();
  // The signal gives the run half a minute to drain before its time limit.
  command_words words =
      command_words{"sbatch", "--parsable", "--job-name=" + name} + resource_flags(request, hosts) +
      command_words{"--requeue", "--signal=B:TERM@30", "--open-mode=append",
                    "--output=" + as_output_pattern(job_output(request, output_stream::out)),
                    "--error=" + as_output_pattern(job_output(request, output_stream::error))};
  add_flag(words, "--partition", target.partition);
  if (!target.time_limit.empty()) {
    words.push_back("--time=" + target.time_limit);
  }
  if (request.cores == 0) {
    words.emplace_back("--exclusive");
  }
  launch_request inside = request;
  inside.resume = true;  // The job may be requeued.

  return words + target.passed +
         command_words{"--wrap=exec " +
                       shell_line(inside.words_for("launch") + command_words{"--via=slurm"} +
                                  inside.all_run_flags())};
}

command_words slurm_words(launch_request& request) {
  return is_in_allocation() ? srun_words(request) : sbatch_words(request);
}

/// Shows a submitted job's output until it has gone, and takes it along if this process dies.
class attached_job {
 public:
  attached_job(std::string id, launch_observer& observer)
      : id_(std::move(id)), observer_(observer) {}

  void follow(stop_requests& requests, growing_file& out, growing_file& error) {
    const last_resort cancel({"scancel", id_});
    auto look_at = control_channel::clock::now();
    for (duration pause = 200ms; !gone_;) {
      requests.wait(std::min(look_at, control_channel::clock::now() + 200ms));
      obey(requests);
      if (control_channel::clock::now() >= look_at) {
        look();
        // A controller has many to answer.
        pause = std::min<duration>(pause * 9 / 8, 10s);
        look_at = control_channel::clock::now() + (draining_ ? 500ms : pause);
      }
      write_all(STDERR_FILENO, error.take_more());
      write_all(STDOUT_FILENO, out.take_more());
    }
  }

 private:
  void obey(const stop_requests& requests) {
    if (requests.signal() != 0 && !std::exchange(draining_, true)) {
      look();
      run_to_end(state_ == "RUNNING" ? command_words{"scancel", "--batch", "--signal=USR1", id_}
                                     : command_words{"scancel", id_});
    }
    if (requests.wants_stop()) {
      run_to_end({"scancel", id_});
      gone_ = true;
    }
  }

  void look() {
    const program_result queue =
        run_to_end({"squeue", "--noheader", "--jobs=" + id_, "--format=%T %r"});
    if (queue.status != 0 && queue.error.find("Invalid job id") == std::string::npos) {
      tell("cannot be asked after: " + queue.error.substr(0, queue.error.find('\n')));
      return;
    }
    gone_ = queue.out.empty();
    const std::string line = queue.out.substr(0, queue.out.find('\n'));
    state_ = line.substr(0, line.find(' '));
    if (state_ == "PENDING" && !line.ends_with("None")) {
      tell("waits: " + line.substr(state_.size() + 1));
    }
  }

  void tell(const std::string& news) {
    if (std::exchange(last_news_, news) != news) {
      observer_.notice({}, fmt::format("job {} {}", id_, news));
    }
  }

  std::string id_;
  launch_observer& observer_;
  std::string state_;
  std::string last_news_;
  bool draining_ = false;
  bool gone_ = false;
};

int submit(launch_request& request, claimed_folder& folder, launch_observer& observer) {
  stop_requests requests(observer);
  growing_file out = growing_file::from_its_end(job_output(request, output_stream::out));
  growing_file error = growing_file::from_its_end(job_output(request, output_stream::error));
  const program_result submitted = run_to_end(sbatch_words(request));
  const std::string id = submitted.out.substr(0, submitted.out.find_first_of(";\n"));
  if (submitted.status != 0 || id.empty()) {
    throw pipeline_error("Slurm did not take the job:\n" +
                         submitted.error.substr(0, submitted.error.find_last_not_of('\n') + 1));
  }
  observer.notice(
      {}, fmt::format("submitted job {}, with the run folder {}", id, request.out.string()));
  if (request.target.detach) {
    folder.keep();
    write_all(STDOUT_FILENO, id + '\n');
    return 0;
  }
  attached_job(id, observer).follow(requests, out, error);
  if (const int status = folder.exit_status(requests, -1); status >= 0) {
    return status;
  }
  const program_result job = run_to_end({"scontrol", "show", "job", id});
  if (job.out.find(" ExitCode=2:0") != std::string::npos) {
    return 2;
  }
  throw run_error(
      fmt::format("job {} has ended, and left no report. `sacct --jobs={}` may say why.", id, id));
}

std::string describe_slurm(launch_request request) {
  request.out = folder_to_show(request.out);
  return shell_line(slurm_words(request)) + '\n';
}

int launch_on_slurm(launch_request request, launch_observer& observer) {
  const char* const restarts = std::getenv("SLURM_RESTART_COUNT");
  request.resume = request.resume || (restarts != nullptr && restarts != std::string_view("0") &&
                                      !request.out.empty());
  claimed_folder folder(request);
  return is_in_allocation() ? run_job_step(srun_words(request), folder, observer)
                            : submit(request, folder, observer);
}

}  // namespace

const launcher slurm_launcher{describe_slurm, launch_on_slurm};

}  // namespace spillway::deploy
