#include "cli/commands.hpp"

#include <fcntl.h>

#include <csignal>

#include "cli/run_display.hpp"
#include "cli/terminal_text.hpp"
#include "deploy/descriptor.hpp"
#include "deploy/local_launcher.hpp"
#include "gpu/device.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/pipeline/setting_reader.hpp"

namespace spillway::cli {
namespace {

deploy::core_assignment assign_cores(const run_flags& flags) {
  return deploy::assign_cores(gpu::host_device(), flags.nodes, flags.cores);
}

plan plan_for(const pipeline& stages, const deploy::core_assignment& cores,
              const run_flags& flags) {
  cluster_shape cluster = cores.shape();
  if (flags.memory) {
    const setting typed(*flags.memory, place("--memory"));
    cluster.memory_cap_bytes = setting_reader(typed, "it").byte_count();
  }
  return make_plan(stages, cluster, flags.changes, deploy::deal_gpus);
}

duration node_timeout_of(const run_flags& flags) {
  if (!flags.node_timeout) {
    return default_node_timeout;
  }
  const setting typed(*flags.node_timeout, place("--node-timeout"));
  const setting_reader reader(typed, "it");
  if (reader.time_span() < std::chrono::seconds(1)) {
    reader.must_be("at least 1s");
  }
  return reader.time_span();
}

/// Or a node's pipe or socket could take the number of a standard stream that is closed.
void fill_closed_streams() {
  for (int number = STDIN_FILENO; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) < 0) {
      deploy::checked(open("/dev/null", O_RDWR), "open /dev/null");
    }
  }
}

}  // namespace

int print_result(std::string_view text) {
  deploy::checked(deploy::write_all(STDOUT_FILENO, text) ? 0 : -1, "write the output");
  return exit_done;
}

int run_pipeline(const pipeline& stages, const run_flags& flags) {
  fill_closed_streams();
  raise_descriptor_limit();
  // A write past `ulimit -f` then fails with an error that names the file.
  std::signal(SIGXFSZ, SIG_IGN);
  const deploy::core_assignment cores = assign_cores(flags);
  run_display display(flags.nodes);
  deploy::invocation run(
      plan_for(stages, cores, flags), cores,
      {.out = flags.out,
       .resume = flags.resume,
       .node_timeout = node_timeout_of(flags),
       .plan_again =
           [&](const cluster_shape& rest) { return make_plan(stages, rest, flags.changes); },
       .notify = [&](const std::string& line) { display.notice({}, line); }});
  const auto [report, signal] = deploy::launch_locally(run, display);
  if (signal != 0) {
    return exit_interrupted + signal;
  }
  return report.at("status") == "done" ? exit_done : exit_failed;
}

int check_pipeline(const pipeline& stages, const run_flags& flags) {
  const deploy::core_assignment cores = assign_cores(flags);
  std::string text = printable_lines(explain(plan_for(stages, cores, flags)));
  if (cores.warning) {
    deploy::write_all(STDERR_FILENO, *cores.warning + '\n');
  }
  return print_result(text.ends_with('\n') ? text : text + '\n');
}

}  // namespace spillway::cli
