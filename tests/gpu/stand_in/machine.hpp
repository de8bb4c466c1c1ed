#pragma once

// A stand-in for the CUDA and NVML calls that the back end makes. It holds the back end to CUDA's
// rules and injects CUDA's errors. It says nothing about speed: streams never compete.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <bitset>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace spillway::stand_in {

using clock = std::chrono::steady_clock;
using sm_set = std::bitset<256>;

inline constexpr int least_priority = 0;
inline constexpr int greatest_priority = -5;
inline constexpr int sm_threads = 2048;

/// Described by these words in SPILLWAY_CUDA_STAND_IN:
///   sms=N memory_mib=N   its size
///   groups=N             the most groups of 8 SMs that a split yields
///   mig vgpu mps nvlink  what it is, and has
///   busy                 another process holds it exclusively
///   no_pools no_ipc      it lacks them
///   no_overlap           an SM cannot be in two live green contexts
///   lone_remainder       a split's remainder cannot be combined with its groups
/// On the first GPU, these describe the host:
///   driver=N             the CUDA version that the driver supports, as 12040
///   no_green no_nvml     it lacks them
///   hang crash           what the driver does when it starts
struct gpu {
  [[nodiscard]] bool has(const std::string& word) const { return words.contains(word); }
  [[nodiscard]] int number(const std::string& word, int otherwise) const;
  [[nodiscard]] int sms() const { return number("sms", 132); }
  [[nodiscard]] std::size_t memory_bytes() const;
  /// Each of its bytes is `index` + 1.
  [[nodiscard]] std::string uuid() const;

  int index = 0;
  std::map<std::string, std::string> words;
  CUcontext primary = nullptr;
  std::size_t used_bytes = 0;
};

}  // namespace spillway::stand_in

// CUDA's handles point to these. None is ever freed, so that a use after destruction is seen.
// NOLINTBEGIN(readability-identifier-naming)
struct CUctx_st {
  spillway::stand_in::gpu* device = nullptr;
  spillway::stand_in::sm_set sms;
  bool green = false;
  bool live = true;
  /// Of a green context: the thread that it is current on.
  std::thread::id holder;
  int streams = 0;
  int events = 0;
};

struct CUstream_st {
  /// Returns the work's number. `effect` happens only when the host learns that the work is done.
  std::uint64_t submit(std::chrono::nanoseconds duration, std::function<void()> effect = {});
  void complete_up_to(std::uint64_t number);

  CUcontext context = nullptr;
  int priority = 0;
  bool live = true;
  std::uint64_t submitted = 0;
  std::uint64_t completed = 0;
  spillway::stand_in::clock::time_point busy_until;
  std::deque<std::function<void()>> effects;
  long kernels_in_flight = 0;
};

struct CUevent_st {
  CUcontext context = nullptr;
  bool live = true;
  cudaStream_t stream = nullptr;
  std::uint64_t number = 0;
  spillway::stand_in::clock::time_point due;
};
// NOLINTEND(readability-identifier-naming)

namespace spillway::stand_in {

struct machine {
  /// Starts the driver, or starts it again if the test has asked for another machine.
  void boot();
  [[nodiscard]] bool host_has(const std::string& word) const;
  gpu& at(int ordinal) const;
  /// The error that the test has asked of this call, if its turn has come.
  cudaError_t injected(const char* call);

  template <class Handle>
  Handle* keep(Handle made) {
    const auto kept = std::make_shared<Handle>(std::move(made));
    handles.push_back(kept);
    return kept.get();
  }

  std::mutex mutex;
  std::string booted_as;
  int booted_in_process = 0;
  std::vector<gpu*> installed;
  std::vector<gpu*> visible;
  cudaError_t sticky = cudaSuccess;
  std::string fault;
  int fault_calls = 0;
  std::vector<CUcontext> green_contexts;
  std::vector<std::shared_ptr<void>> handles;
  /// "splits", "green contexts" and "queues" (CUDA_DEVICE_MAX_CONNECTIONS at the start);
  /// "live handles" and "device bytes"; "kernels", "SM ns" and "longest kernel ns";
  /// "most in flight" on a background stream; "largest copy" and "peer copies"; "IPC opens".
  std::map<std::string, long> tallies;
};

machine& the_machine();
CUcontext& current_context();
cudaError_t& last_error();

/// Aborts with a message if `kept` is false, since callers may swallow an error.
void require(bool kept, const char* rule);
/// Makes it the calling thread's.
void make_current(CUcontext context);
/// Checks that the calling thread may put work on it.
CUstream_st& usable(cudaStream_t stream);
cudaStream_t make_stream(CUcontext context, int priority);

/// Runs a call's body under the lock, unless a sticky or an injected error comes first.
cudaError_t call(const char* name, const std::function<cudaError_t(machine&)>& body);
/// For the calls that release something, which take effect even after a fault.
cudaError_t release(const std::function<void(machine&)>& body);

}  // namespace spillway::stand_in
