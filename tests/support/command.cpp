#include "tests/support/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>
#include <thread>

namespace spillway::test {
namespace fs = std::filesystem;

std::ostream& operator<<(std::ostream& stream, const command_result& result) {
  return stream << "status " << result.status << "\nstdout:\n"
                << result.out << "stderr:\n"
                << result.err;
}

fs::path spillway_program() { return binary_dir() / "bin/spillway"; }

running_command::running_command(std::vector<std::string> words, const fs::path& folder) {
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output_.write("stdout", "").c_str(),
                                   O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, output_.write("stderr", "").c_str(),
                                   O_WRONLY, 0);
  posix_spawn_file_actions_addchdir_np(&files, (folder.empty() ? output_.path() : folder).c_str());
  // However the tests were started, the command finds every signal at its default.
  sigset_t every;
  sigfillset(&every);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &every);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawnp(&pid_, argv[0], &files, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), words.front());
  }
}

running_command::~running_command() {
  if (pid_ > 0) {
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
}

std::string running_command::out() const { return read_file(output_.path() / "stdout"); }
std::string running_command::err() const { return read_file(output_.path() / "stderr"); }

command_result running_command::wait(std::chrono::seconds limit) {
  int status = 0;
  rusage usage{};
  if (!eventually([&] { return wait4(pid_, &status, WNOHANG, &usage) == pid_; }, limit)) {
    throw std::runtime_error("the command did not end. It printed:\n" + out() + err());
  }
  pid_ = 0;
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
          .out = out(),
          .err = err(),
          .peak_resident_bytes = static_cast<std::size_t>(usage.ru_maxrss) * 1024};
}

command_result run_spillway(std::vector<std::string> arguments, const fs::path& folder) {
  arguments.insert(arguments.begin(), spillway_program());
  return running_command(std::move(arguments), folder).wait();
}

bool eventually(const std::function<bool()>& condition, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

json read_json(const fs::path& file) { return json::parse(read_file(file)); }

std::vector<json> read_json_lines(const fs::path& file) {
  std::vector<json> rows;
  std::istringstream lines(read_file(file));
  for (std::string line; std::getline(lines, line);) {
    rows.push_back(json::parse(line));
  }
  return rows;
}

}  // namespace spillway::test
