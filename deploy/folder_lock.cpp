#include "deploy/folder_lock.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <spillway/error.hpp>
#include <thread>

// Two locks on bytes of one file. They belong to open files rather than processes, so forks keep
// them, and two runs inside one program exclude each other.
namespace spillway::deploy {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr off_t owner_byte = 0;
constexpr off_t any_process_byte = 1;
/// A process that has a GPU can take seconds to go.
constexpr auto leftovers_limit = 10s;

fs::path lock_file(const fs::path& folder) { return folder / "nodes/lock"; }

struct flock claim_on(off_t byte) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

descriptor open_lock(const fs::path& folder) {
  const fs::path file = lock_file(folder);
  return descriptor(
      checked(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), "write " + file.string()));
}

bool take(const descriptor& file, off_t byte, const fs::path& folder) {
  struct flock claim = claim_on(byte);
  const int result = fcntl(file.get(), F_OFD_SETLK, &claim);
  if (result < 0 && (errno == EAGAIN || errno == EACCES)) {
    return false;
  }
  return checked(result, "lock " + lock_file(folder).string()) == 0;
}

}  // namespace

folder_lock::folder_lock(const fs::path& folder)
    : owner_(open_lock(folder)), any_process_(open_lock(folder)) {
  if (!take(owner_, owner_byte, folder)) {
    throw pipeline_error(
        fmt::format("another run is using the run folder {}. Let it end, or name another folder.",
                    folder.string()));
  }
  const auto give_up = std::chrono::steady_clock::now() + leftovers_limit;
  while (!take(any_process_, any_process_byte, folder)) {
    if (std::chrono::steady_clock::now() > give_up) {
      throw pipeline_error(fmt::format(
          "processes of the last run in {} are still alive. End those that have {} open.",
          folder.string(), lock_file(folder).string()));
    }
    std::this_thread::sleep_for(10ms);
  }
}

bool folder_lock::is_held(const fs::path& folder) {
  const descriptor file(open(lock_file(folder).c_str(), O_RDONLY | O_CLOEXEC));
  struct flock holder = claim_on(owner_byte);
  return fcntl(file.get(), F_OFD_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
}

}  // namespace spillway::deploy
