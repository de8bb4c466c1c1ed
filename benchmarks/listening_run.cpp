#include "benchmarks/listening_run.hpp"

#include <fmt/format.h>

#include <csignal>
#include <fstream>

namespace spillway::bench {
namespace {

words listening_line(const std::string& pipeline, const words& flags) {
  words line = confined_to({0, 1});
  line.insert(line.end(), {test::spillway_program(), "run", pipeline_file(pipeline), "--out", "run",
                           "--listen", "127.0.0.1:0"});
  line.insert(line.end(), flags.begin(), flags.end());
  return line;
}

/// Of `measure`, which is given each one's folder in /proc, over a process and its descendants.
double sum_over_family(pid_t process,
                       const std::function<double(const std::filesystem::path&)>& measure) {
  double sum = measure(fmt::format("/proc/{}", process));
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", process));
  for (pid_t child = 0; children >> child;) {
    sum += sum_over_family(child, measure);
  }
  return sum;
}

}  // namespace

listening_run::listening_run(const std::string& pipeline, const words& flags)
    : command_(listening_line(pipeline, flags), folder_.path()) {
  if (!test::eventually([&] { return command_.err().find("http://") != std::string::npos; })) {
    throw std::runtime_error("the run does not listen: " + command_.err());
  }
  url_ = command_.err().substr(command_.err().find("http://"));
  url_.resize(url_.find('\n'));
}

void listening_run::await_ready() const {
  if (!test::eventually([&] { return !curl({url_ + "/v2/health/ready"}).empty(); })) {
    throw std::runtime_error("the run is not ready: " + command_.err());
  }
}

double listening_run::cpu_seconds() const {
  return sum_over_family(command_.pid(), [](const std::filesystem::path& process) {
    double seconds = 0;
    for (const auto& thread : std::filesystem::directory_iterator(process / "task")) {
      double nanoseconds = 0;
      std::ifstream(thread.path() / "schedstat") >> nanoseconds;
      seconds += nanoseconds / 1e9;
    }
    return seconds;
  });
}

double listening_run::resident_mebibytes() const {
  return sum_over_family(command_.pid(), [](const std::filesystem::path& process) {
    double pages = 0;
    std::ifstream(process / "statm") >> pages >> pages;
    return pages * getpagesize() / (1 << 20);
  });
}

json listening_run::await_end() {
  if (const test::command_result result = command_.wait();
      result.status != 0 && result.status != 128 + SIGTERM) {
    throw std::runtime_error(result.err);
  }
  return test::read_json(out() / "report.json");
}

json listening_run::drain() {
  kill(command_.pid(), SIGTERM);
  return await_end();
}

std::string curl(const words& more) {
  words line{"/usr/bin/env", "curl", "--silent", "--fail", "--noproxy", "*"};
  line.insert(line.end(), more.begin(), more.end());
  const test::command_result result = test::running_command(line).wait();
  return result.status == 0 ? result.out : "";
}

}  // namespace spillway::bench
