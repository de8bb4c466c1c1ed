#include "gpu/survey.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <thread>

#include "gpu/backend.hpp"
#include "gpu/library_folder.hpp"
#include "gpu/survey_text.hpp"

namespace spillway::gpu {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr const char* queues_variable = "CUDA_DEVICE_MAX_CONNECTIONS";
/// Without persistence mode, the driver takes some seconds to start on each GPU.
constexpr auto survey_limit = 60s;

/// False if `from` is still open at the deadline.
bool read_to_end(int from, clock::time_point deadline, std::string& text) {
  for (auto left = deadline - clock::now(); left > 0s; left = deadline - clock::now()) {
    pollfd readable{.fd = from, .events = POLLIN};
    if (poll(&readable, 1, std::chrono::ceil<std::chrono::milliseconds>(left).count()) > 0) {
      std::array<char, 4096> chunk{};
      const ssize_t count = read(from, chunk.data(), chunk.size());
      if (count <= 0) {
        return true;
      }
      text.append(chunk.data(), count);
    }
  }
  return false;
}

/// Gives up on a process that is stuck inside the driver, where not even SIGKILL ends it.
void reap(pid_t helper) {
  const auto deadline = clock::now() + 5s;
  while (waitpid(helper, nullptr, WNOHANG) == 0 && clock::now() < deadline) {
    std::this_thread::sleep_for(200us);
  }
}

/// The part of the environment that a survey depends on.
std::string survey_settings() {
  std::string settings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if ((setting.starts_with("CUDA_") || setting.starts_with("SPILLWAY_CUDA_")) &&
        !setting.starts_with(queues_variable)) {
      settings.append(setting).push_back('\0');
    }
  }
  return settings;
}

}  // namespace

std::string backend_module() {
  const char* const chosen = std::getenv(backend_variable);
  return chosen != nullptr && *chosen != '\0' ? chosen : library_folder() / "libspillway_cuda.so";
}

gpu_survey survey_in_helper(std::chrono::milliseconds limit) {
  std::string program = library_folder() / "spillway-gpu-survey";
  std::string module = backend_module();
  const auto cannot_start = [&](int cause) {
    return gpu_survey{.why_none = fmt::format("cannot run {}: {}", program, std::strerror(cause))};
  };
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    return cannot_start(errno);
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  const std::array<char*, 3> words{program.data(), module.data(), nullptr};
  pid_t helper = 0;
  const int refusal = posix_spawn(&helper, words[0], &files, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  std::string text;
  const bool ended = refusal != 0 || read_to_end(ends[0], clock::now() + limit, text);
  close(ends[0]);
  if (refusal != 0) {
    return cannot_start(refusal);
  }
  if (!ended) {
    kill(helper, SIGKILL);
  }
  reap(helper);
  return survey_from_text(text).value_or(gpu_survey{
      .why_none = ended ? "the process that looks for GPUs crashed; check them with nvidia-smi"
                        : fmt::format("the NVIDIA driver did not answer within {:g} s; check it "
                                      "with nvidia-smi",
                                      std::chrono::duration<double>(limit).count())});
}

void widen_hardware_queues() { setenv(queues_variable, "32", 0); }

gpu_survey find_gpus() {
  if (SPILLWAY_HAS_CUDA == 0) {
    return {.why_none = "Spillway was built without CUDA; build it where CUDA 13 is installed"};
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible != nullptr && *visible == '\0') {
    return {.why_none = "CUDA_VISIBLE_DEVICES is empty, which hides every GPU"};
  }
  static std::mutex mutex;
  static std::optional<std::string> known_settings;
  static gpu_survey known;
  const std::scoped_lock lock(mutex);
  if (std::string settings = survey_settings(); settings != known_settings) {
    known = survey_in_helper(survey_limit);
    known_settings = std::move(settings);
  }
  if (!known.gpus.empty()) {
    // Now, before the caller starts threads that read the environment, or a stage calls CUDA.
    widen_hardware_queues();
  }
  return known;
}

}  // namespace spillway::gpu
