#include "cli/command_line.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <spillway/error.hpp>
#include <spillway/run.hpp>

#include "cli/commands.hpp"
#include "cli/terminal_text.hpp"
#include "deploy/core_assignment.hpp"
#include "runtime/host/limits.hpp"

namespace spillway {
namespace cli {
namespace {

[[noreturn]] void refuse_unbuilt(std::string_view what) {
  throw pipeline_error(fmt::format("{} is not available in this version", what));
}

/// Accepts plain decimal numbers alone: CLI11 would read 010 as eight.
CLI::Validator count_up_to(int most) {
  return {[most](const std::string& given) {
            int count = 0;
            const bool valid = CLI::detail::lexical_cast(given, count) &&
                               std::to_string(count) == given && count >= 1 && count <= most;
            return valid ? ""
                         : fmt::format("\"{}\" is not a whole number from 1 to {}", given, most);
          },
          ""};
}

void add_plan_flags(CLI::App& command, run_flags& flags) {
  command.add_option("--nodes", flags.nodes, "Node processes to start on this host (default: 1)")
      ->type_name("N")
      ->check(count_up_to(deploy::max_local_nodes));
  command
      .add_option("--cores", flags.cores, "Cores for each node (default: all, divided among them)")
      ->type_name("N")
      ->check(count_up_to(deploy::max_cores_per_node));
  command
      .add_option("--memory", flags.memory,
                  "What stages may allocate on each device (default: all but some headroom)")
      ->type_name("SIZE");
  command.add_option("--policy", flags.changes.policy, "cascade, silo or shared")
      ->type_name("NAME");
  command
      .add_option("--set", flags.changes.settings,
                  "Change a key of the pipeline, as in stages.source.with.count=10")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void add_run_flags(CLI::App& command, run_flags& flags) {
  command.add_option("--out", flags.out, "The run folder (default: a new one under ./runs)")
      ->type_name("DIR");
  add_plan_flags(command, flags);
  command.add_flag("--resume", flags.resume, "Carry on from what the run in --out has committed");
  command
      .add_option("--node-timeout", flags.node_timeout,
                  "How long a node may be silent before it is given up (default: 5s)")
      ->type_name("TIME");
  command
      .add_option_function<std::string>("--listen", [](const auto&) { refuse_unbuilt("--listen"); })
      ->group("");
}

/// Reads the flags and calls `act`. Whatever goes wrong becomes a message and an exit status.
int parse_and(CLI::App& app, int argc, const char* const* argv, const std::function<int()>& act) {
  try {
    app.parse(argc, argv);
    return act();
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    print_error(fmt::format("{}\nRun with --help for the usage.", error.what()));
    return exit_refused;
  } catch (const pipeline_error& error) {
    print_error(error.what());
    return exit_refused;
  } catch (const std::exception& error) {
    print_error(explain(error));
    return exit_failed;
  }
}

}  // namespace

int run_command_line(int argc, const char* const* argv) {
  CLI::App app("Runs a pipeline of stages so that no core idles while any stage has work.",
               "spillway");
  app.set_version_flag("--version", "spillway " SPILLWAY_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  std::string file;
  run_flags flags;
  bool as_json = false;

  CLI::App* const run = app.add_subcommand("run", "Run a pipeline file");
  CLI::App* const check = app.add_subcommand("check", "Explain or refuse a pipeline file's plan");
  for (CLI::App* command : {run, check}) {
    command->add_option("FILE", file, "The pipeline file")->type_name("")->required();
  }
  add_run_flags(*run, flags);
  add_plan_flags(*check, flags);
  CLI::App* const devices = app.add_subcommand("devices", "List the devices that a run may use");
  CLI::App* const status = app.add_subcommand("status", "Show a live or ended run");
  status->add_option("DIR", flags.out, "The run folder")->type_name("")->required();
  for (CLI::App* command : {devices, status}) {
    command->add_flag("--json", as_json, "Print JSON");
  }
  for (const char* name : {"launch", "sim"}) {
    app.add_subcommand(name)->group("")->preparse_callback(
        [name](std::size_t) { refuse_unbuilt(fmt::format("`spillway {}`", name)); });
  }

  return parse_and(app, argc, argv, [&] {
    if (run->parsed()) {
      return run_pipeline(pipeline::load(file), flags);
    }
    if (check->parsed()) {
      return check_pipeline(pipeline::load(file), flags);
    }
    if (status->parsed()) {
      return show_status(flags.out, as_json);
    }
    if (devices->parsed()) {
      return list_devices(as_json);
    }
    std::cerr << app.help();
    return exit_refused;
  });
}

}  // namespace cli

int main(const pipeline& stages, int argc, const char* const* argv) {
  CLI::App app("Runs this program's pipeline.");
  cli::run_flags flags;
  cli::add_run_flags(app, flags);
  return cli::parse_and(app, argc, argv, [&] { return cli::run_pipeline(stages, flags); });
}

}  // namespace spillway
