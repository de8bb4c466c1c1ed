#include "deploy/run_folder.hpp"

#include <fcntl.h>
#include <fmt/chrono.h>

#include <nlohmann/json.hpp>
#include <spillway/error.hpp>

#include "deploy/descriptor.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::deploy {
namespace {

namespace fs = std::filesystem;

fs::path make_default_folder() {
  fs::create_directories("runs");
  const std::string stem = fmt::format("runs/{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr)));
  fs::path folder = stem;
  for (int attempt = 2; !fs::create_directory(folder); ++attempt) {
    folder = fmt::format("{}-{}", stem, attempt);
  }
  return folder;
}

void write_atomically(const fs::path& file, std::string_view content) {
  const fs::path partial =
      file.parent_path() / fmt::format(".{}.partial", file.filename().string());
  const std::string action = "write " + file.string();
  const descriptor out(
      checked(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), action));
  if (!write_all(out.get(), content) || rename(partial.c_str(), file.c_str()) != 0) {
    const int cause = errno;
    unlink(partial.c_str());
    throw std::system_error(cause, std::generic_category(), "cannot " + action);
  }
}

}  // namespace

run_folder::run_folder(const fs::path& wanted) {
  try {
    path_ = fs::absolute(wanted.empty() ? make_default_folder() : wanted);
    fs::create_directories(path_);
    if (!fs::is_empty(path_) || !fs::create_directory(path_ / "nodes")) {
      throw pipeline_error(
          fmt::format("the run folder {} is already used. Name a new or empty one, or remove it.",
                      wanted.string()));
    }
    path_ = fs::canonical(path_);
  } catch (const fs::filesystem_error& error) {
    const std::string advice = advice_on(error.code().value());
    throw pipeline_error(fmt::format(
        "cannot make the run folder {}: {}{}", wanted.empty() ? "under ./runs" : wanted.string(),
        error.code().message(), advice.empty() ? ". Name another with --out." : advice));
  }
}

fs::path run_folder::log_file(int rank) const { return path_ / fmt::format("nodes/{}.log", rank); }
fs::path run_folder::pid_file(int rank) const { return path_ / fmt::format("nodes/{}.pid", rank); }

void run_folder::write_pid(int rank, int pid) const {
  write_atomically(pid_file(rank), fmt::format("{}\n", pid));
}

void run_folder::write_report(const json& report) const {
  write_atomically(path_ / "report.json",
                   report.dump(2, ' ', false, json::error_handler_t::replace) + '\n');
}

}  // namespace spillway::deploy
