#include "tests/gpu/stand_in/machine.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace spillway::stand_in {
namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream all(text);
  for (std::string part; std::getline(all, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

/// As the driver does: numbers or the starts of UUIDs, up to the first that names no one GPU.
std::vector<gpu*> visible_among(const std::vector<gpu*>& installed) {
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) {
    return installed;
  }
  std::vector<gpu*> visible;
  for (const std::string& entry : split(variable("CUDA_VISIBLE_DEVICES"), ',')) {
    const auto named = [&](const gpu* device) {
      return entry == std::to_string(device->index) ||
             (entry.size() > 4 && device->uuid().starts_with(entry));
    };
    if (std::ranges::count_if(installed, named) != 1) {
      break;
    }
    visible.push_back(*std::ranges::find_if(installed, named));
  }
  return visible;
}

}  // namespace

int gpu::number(const std::string& word, int otherwise) const {
  return has(word) ? std::stoi(words.at(word)) : otherwise;
}

std::size_t gpu::memory_bytes() const {
  return static_cast<std::size_t>(number("memory_mib", 80 << 10)) << 20;
}

std::string gpu::uuid() const {
  const char* const digits = "0123456789abcdef";
  std::string text = has("mig") ? "MIG" : "GPU";
  for (const int bytes : {4, 2, 2, 2, 6}) {
    text += '-';
    for (int byte = 0; byte < bytes; ++byte) {
      text += {digits[(index + 1) / 16], digits[(index + 1) % 16]};
    }
  }
  return text;
}

void machine::boot() {
  const std::string devices = variable("SPILLWAY_CUDA_STAND_IN");
  const std::string wanted = devices + '#' + variable("SPILLWAY_CUDA_STAND_IN_BOOT");
  if (wanted == booted_as) {
    require(booted_in_process == getpid(), "a process that has started CUDA cannot fork a user");
    return;
  }
  booted_as = wanted;
  booted_in_process = getpid();
  sticky = cudaSuccess;
  fault.clear();
  tallies = {{"queues", std::stol("0" + variable("CUDA_DEVICE_MAX_CONNECTIONS"))}};
  installed.clear();
  for (const std::string& described : split(devices, ';')) {
    gpu* const device = keep(gpu{.index = static_cast<int>(installed.size())});
    for (const std::string& word : split(described, ' ')) {
      const std::size_t equals = word.find('=');
      device->words[word.substr(0, equals)] = word.substr(equals + 1);
    }
    device->primary =
        keep(CUctx_st{.device = device, .sms = ~sm_set() >> (sm_set().size() - device->sms())});
    installed.push_back(device);
  }
  visible = visible_among(installed);
  while (host_has("hang")) {
    pause();
  }
  if (host_has("crash")) {
    raise(SIGKILL);
  }
}

bool machine::host_has(const std::string& word) const {
  return !installed.empty() && installed.front()->has(word);
}

gpu& machine::at(int ordinal) const {
  require(ordinal >= 0 && ordinal < std::ssize(visible), "an ordinal names a visible device");
  return *visible[ordinal];
}

cudaError_t machine::injected(const char* call) {
  const char* const wanted = std::getenv("SPILLWAY_CUDA_STAND_IN_FAULT");
  if (wanted == nullptr || !std::string_view(wanted).starts_with(std::string(call) + ' ')) {
    return cudaSuccess;
  }
  if (std::exchange(fault, wanted) != wanted) {
    fault_calls = 0;
  }
  std::string name;
  int error = 0;
  int successes = 0;
  int times = 0;
  std::istringstream(fault) >> name >> error >> successes >> times;
  const int turn = fault_calls++ - successes;
  return turn >= 0 && turn < times ? static_cast<cudaError_t>(error) : cudaSuccess;
}

machine& the_machine() {
  static auto* const only = new machine;  // A buffer may outlive every static object.
  return *only;
}

CUcontext& current_context() {
  thread_local CUcontext current = nullptr;
  return current;
}

cudaError_t& last_error() {
  thread_local cudaError_t last = cudaSuccess;
  return last;
}

void require(bool kept, const char* rule) {
  if (!kept) {
    std::fprintf(stderr, "CUDA stand-in: broken rule: %s\n", rule);
    std::abort();
  }
}

void make_current(CUcontext context) {
  if (current_context() != nullptr) {
    current_context()->holder = {};
  }
  if (context != nullptr && context->green) {
    require(context->live, "a destroyed context is not made current");
    require(context->holder == std::thread::id(), "a green context serves one thread at a time");
    context->holder = std::this_thread::get_id();
  }
  current_context() = context;
}

CUstream_st& usable(cudaStream_t stream) {
  require(stream != nullptr, "work goes on an explicit stream");
  require(stream->live, "a destroyed stream takes no work");
  require(stream->context == current_context(), "a stream is used with its context current");
  return *stream;
}

cudaStream_t make_stream(CUcontext context, int priority) {
  require(priority >= greatest_priority && priority <= least_priority, "priorities are in range");
  ++context->streams;
  ++the_machine().tallies["live handles"];
  return the_machine().keep(CUstream_st{.context = context, .priority = priority});
}

cudaError_t call(const char* name, const std::function<cudaError_t(machine&)>& body) {
  machine& host = the_machine();
  const std::scoped_lock lock(host.mutex);
  require(host.booted_in_process == getpid(), "cudaGetDeviceCount comes first in each process");
  cudaError_t result = host.sticky != cudaSuccess ? host.sticky : host.injected(name);
  if (result == cudaSuccess) {
    result = body(host);
  }
  if (result != cudaSuccess) {
    last_error() = result;
  }
  return result;
}

cudaError_t release(const std::function<void(machine&)>& body) {
  machine& host = the_machine();
  const std::scoped_lock lock(host.mutex);
  body(host);
  return host.sticky;
}

extern "C" long stand_in_tally(const char* name) {
  const std::scoped_lock lock(the_machine().mutex);
  return the_machine().tallies[name];
}

extern "C" bool stand_in_reaches(cudaStream_t stream, int sm) { return stream->context->sms[sm]; }

extern "C" void stand_in_occupy(void* stream, long nanoseconds) {
  const std::scoped_lock lock(the_machine().mutex);
  static_cast<cudaStream_t>(stream)->submit(std::chrono::nanoseconds(nanoseconds));
}

extern "C" int stand_in_priority(cudaStream_t stream) { return stream->priority; }

}  // namespace spillway::stand_in

std::uint64_t CUstream_st::submit(std::chrono::nanoseconds duration, std::function<void()> effect) {
  busy_until = std::max(busy_until, spillway::stand_in::clock::now()) + duration;
  effects.push_back(std::move(effect));
  return ++submitted;
}

void CUstream_st::complete_up_to(std::uint64_t number) {
  for (; completed < number; ++completed) {
    if (effects.front()) {
      effects.front()();
    }
    effects.pop_front();
  }
}
