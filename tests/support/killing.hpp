#pragma once

#include <csignal>
#include <nlohmann/json.hpp>

#include "tests/support/command.hpp"

namespace spillway::test {

/// Runs `words`, whose run folder is `out`, until `tasks` of `source` are committed, and then sends
/// SIGKILL. Returns how many are committed once the nodes have gone. Throws if the run ends first.
inline std::size_t kill_once_committed(const std::vector<std::string>& words,
                                       const std::filesystem::path& out, const std::string& source,
                                       std::size_t tasks) {
  const auto committed = [&] {
    const command_result status = run_spillway({"status", out, "--json"});
    return status.status != 0
               ? 0
               : json::parse(status.out)
                     .value(json::json_pointer("/committed") / source, std::size_t{0});
  };
  running_command command(words);
  const bool got_there =
      eventually([&] { return committed() >= tasks; }, std::chrono::seconds(120));
  kill(command.pid(), SIGKILL);
  const command_result result = command.wait();
  if (!got_there || result.status != -SIGKILL ||
      !eventually([&] { return !exists(out / "nodes/0.pid"); })) {
    throw std::runtime_error("the run was not killed in mid-course: " + result.out + result.err);
  }
  return committed();
}

}  // namespace spillway::test
