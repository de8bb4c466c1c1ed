#include "runtime/stages/output_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/stages/checksum.hpp"

namespace spillway {
namespace {

namespace fs = std::filesystem;

/// Standard output is one even where the shell has sent it to a file, which is not ours to cut.
bool is_stream(const fs::path& path) {
  std::error_code reported_by_open;
  return fs::is_other(path, reported_by_open) || path == "/dev/stdout" || path == "/dev/stderr" ||
         path.parent_path() == "/dev/fd" || path.parent_path() == "/proc/self/fd";
}

/// Not every file system can, and none has to.
void flush_folder(const fs::path& folder) {
  if (const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC); descriptor >= 0) {
    fsync(descriptor);
    close(descriptor);
  }
}

}  // namespace

output_file::output_file(fs::path path)
    : path_(std::move(path)),
      is_stream_(is_stream(path_)),
      descriptor_(open(path_.c_str(),
                       O_CLOEXEC | (is_stream_ ? O_WRONLY | O_APPEND : O_RDWR | O_CREAT), 0666)) {
  if (descriptor_ < 0) {
    fail(errno);
  }
  // Two writers would overwrite each other's lines.
  if (!is_stream_ && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    throw std::runtime_error(
        fmt::format("another stage or run is writing {}. Give each its own path.", path_.string()));
  }
}

output_file::~output_file() { close(descriptor_); }

void output_file::cut_back(const mark& end) {
  if (is_stream_) {
    return;
  }
  const std::uint64_t size = fs::file_size(path_);
  if (size < end.bytes || tail_checksum(end.bytes) != end.tail_checksum) {
    throw std::runtime_error(fmt::format(
        "the run had committed {} bytes of {}, which {}. Put the file back as it was, or start a "
        "new run.",
        end.bytes, path_.string(),
        size < end.bytes ? fmt::format("now has only {}", size) : "has been changed since"));
  }
  if (ftruncate(descriptor_, static_cast<off_t>(end.bytes)) != 0) {
    fail(errno);
  }
  bytes_ = end.bytes;
  committed_ = end;
}

void output_file::append(std::string_view text) {
  for (std::size_t done = 0; done < text.size();) {
    const std::string_view left = text.substr(done);
    const ssize_t written = is_stream_ ? write(descriptor_, left.data(), left.size())
                                       : pwrite(descriptor_, left.data(), left.size(),
                                                static_cast<off_t>(bytes_ + done));
    if (written >= 0) {
      done += static_cast<std::size_t>(written);
    } else if (const int cause = errno; cause != EINTR) {
      if (!is_stream_ && ftruncate(descriptor_, static_cast<off_t>(bytes_)) != 0) {
        flush_error_ = cause;
      }
      fail(cause);
    }
  }
  bytes_ += is_stream_ ? 0 : text.size();
}

output_file::mark output_file::commit() {
  if (bytes_ != committed_.bytes && flush_error_ == 0 && fdatasync(descriptor_) != 0) {
    flush_error_ = errno;
  }
  if (flush_error_ != 0) {
    fail(flush_error_);
  }
  if (bytes_ != committed_.bytes) {
    if (!std::exchange(is_name_durable_, true)) {
      flush_folder(path_.parent_path());
    }
    committed_ = {bytes_, tail_checksum(bytes_)};
  }
  return committed_;
}

std::uint32_t output_file::tail_checksum(std::uint64_t bytes) const {
  std::array<char, 4096> tail{};
  const std::size_t wanted = std::min<std::uint64_t>(bytes, tail.size());
  const ssize_t got = pread(descriptor_, tail.data(), wanted, static_cast<off_t>(bytes - wanted));
  if (got < 0) {
    fail(errno);
  }
  return checksum_of({tail.data(), static_cast<std::size_t>(got)});
}

void output_file::fail(int cause) const {
  throw std::system_error(cause, std::generic_category(), "cannot write " + path_.string());
}

}  // namespace spillway
