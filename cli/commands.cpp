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
  const plan planned = plan_for(stages, cores, flags);
  const deploy::run_folder folder(flags.out);

  run_display display(planned.nodes());
  if (cores.warning) {
    display.notice({}, *cores.warning);
  }
  const auto [report, signal] = deploy::launch_locally(planned, cores, folder, display);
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
