// spillway-gpu-survey MODULE: prints what the back end finds. A process that has brought CUDA up
// cannot fork one that uses it, and a driver in trouble can hang, so this is a process of its own.

#include <dlfcn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "gpu/backend.hpp"
#include "gpu/survey_text.hpp"

namespace spillway::gpu {
namespace {

gpu_survey survey_with(const std::string& module) {
  const char* const chosen = std::getenv(backend_variable);
  if ((chosen == nullptr || *chosen == '\0') && dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    return {.why_none = "no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)"};
  }
  try {
    return load_backend(module).survey();
  } catch (const std::exception& error) {
    return {.why_none = error.what()};
  }
}

}  // namespace
}  // namespace spillway::gpu

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("This is a part of Spillway. To list the GPUs, run `spillway devices`.\n", stderr);
    return 2;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Keeps whatever the driver prints out of the answer.
  const int answer = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const std::string text = to_text(spillway::gpu::survey_with(argv[1]));
  return dprintf(answer, "%s", text.c_str()) < 0 ? 1 : 0;
}
