#include "deploy/launchers/launch_request.hpp"

#include <fmt/format.h>

#include <spillway/error.hpp>

#include "deploy/run_folder.hpp"
#include "runtime/pipeline/counted.hpp"

namespace spillway::deploy {

command_words& own_command() {
  static command_words words{std::filesystem::read_symlink("/proc/self/exe").string()};
  return words;
}

command_words launch_request::program() const {
  command_words words = own_command();
  words.front() = target.command.empty() ? words.front() : target.command;
  return words;
}

command_words launch_request::all_run_flags() const {
  command_words flags{"--out=" + out.string(), fmt::format("--nodes={}", nodes)};
  if (cores > 0) {
    flags.push_back(fmt::format("--cores={}", cores));
  }
  if (!interface.empty()) {
    flags.push_back("--interface=" + interface);
  }
  if (resume) {
    flags.emplace_back("--resume");
  }
  return flags + run_flags;
}

command_words launch_request::words_for(const std::string& command) const {
  return is_program() ? program() : program() + command_words{command, source->file};
}

command_words launch_request::member_words() const {
  return words_for("run") + command_words{"--member=" + target.via} + all_run_flags();
}

std::vector<std::string> launch_request::take_hosts(std::vector<std::string> hosts,
                                                    const std::string& source_of_hosts) {
  if (nodes > std::ssize(hosts)) {
    throw pipeline_error(fmt::format("--nodes is {}, but {} has {}. Each node needs one.", nodes,
                                     source_of_hosts, counted(hosts.size(), "host")));
  }
  nodes = nodes > 0 ? nodes : static_cast<int>(hosts.size());
  if (nodes > max_nodes) {
    throw pipeline_error(
        fmt::format("{} has {} hosts, and a run has at most {} nodes. Choose with --nodes.",
                    source_of_hosts, nodes, max_nodes));
  }
  hosts.resize(nodes);
  return hosts;
}

std::filesystem::path folder_to_show(const std::filesystem::path& wanted) {
  return std::filesystem::absolute(wanted.empty() ? run_folder::default_name() : wanted);
}

}  // namespace spillway::deploy
