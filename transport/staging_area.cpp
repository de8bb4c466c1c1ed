#include "transport/staging_area.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <utility>

namespace spillway::transport {
namespace {

std::string name_of(std::uint64_t label) { return fmt::format("spillway-staging-{:016x}", label); }

/// The result owns `descriptor`, which is closed at once if there is none.
std::optional<gpu::buffer> map(int descriptor, std::size_t bytes) {
  struct stat file{};
  const bool fits = fstat(descriptor, &file) == 0 && std::cmp_equal(file.st_size, bytes);
  void* const data =
      fits ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0)
           : MAP_FAILED;
  if (data == MAP_FAILED) {
    close(descriptor);
    return std::nullopt;
  }
  const auto release = [descriptor, bytes](std::byte* first) {
    munmap(first, bytes);
    close(descriptor);
  };
  return gpu::buffer{{static_cast<std::byte*>(data), release}, bytes};
}

}  // namespace

std::optional<staging_area> staging_area::make(std::size_t bytes) {
  // Passing the limit on a file's size raises a signal, even for one that is only in memory.
  if (rlimit largest{}; getrlimit(RLIMIT_FSIZE, &largest) != 0 || largest.rlim_cur < bytes) {
    return std::nullopt;
  }
  std::random_device entropy;
  ticket admission{.process = getpid(),
                   .label = std::uniform_int_distribution<std::uint64_t>()(entropy)};
  admission.descriptor = memfd_create(name_of(admission.label).c_str(), MFD_CLOEXEC);
  if (admission.descriptor < 0) {
    return std::nullopt;
  }
  // If this fails, the file is too short to be mapped.
  std::ignore = fallocate(admission.descriptor, 0, 0, static_cast<off_t>(bytes));
  const auto memory = map(admission.descriptor, bytes);
  return memory ? std::optional(staging_area{*memory, admission}) : std::nullopt;
}

std::optional<gpu::buffer> staging_area::view(const ticket& of, std::size_t bytes) {
  const std::string path = fmt::format("/proc/{}/fd/{}", of.process, of.descriptor);
  std::error_code unreadable;
  if (!std::filesystem::read_symlink(path, unreadable)
           .string()
           .starts_with("/memfd:" + name_of(of.label))) {
    return std::nullopt;
  }
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return descriptor < 0 ? std::nullopt : map(descriptor, bytes);
}

}  // namespace spillway::transport
