#pragma once

#include <cstdint>
#include <exception>
#include <string>

// What to tell the user who has met a limit of the host.
namespace spillway {

/// Sentences, after a full stop, that name the limit behind an errno and the remedy. Empty if it
/// stands for no limit.
std::string advice_on(int error_number);

/// The error's own words, and the advice if it is a std::bad_alloc or a std::system_error.
std::string explain(const std::exception& error);

/// Lifts the soft limit on descriptors to the hard one.
void raise_descriptor_limit();

/// What the host could give now, by its own estimate. 0 if unknown.
std::size_t available_memory_bytes();

/// How many processes the kernel has killed for want of memory since it started. 0 if unknown.
std::uint64_t count_oom_kills();

/// How a child ended, as waitid(2) tells it.
struct process_end {
  bool exited = false;
  /// Its exit status, or else the signal.
  int number = 0;
};

/// Continues a sentence that begins with the process: "exited with status 3". `oom_kills_before`
/// was counted when it started.
std::string describe(process_end end, std::uint64_t oom_kills_before,
                     std::uint64_t oom_kills_now = count_oom_kills());

}  // namespace spillway
