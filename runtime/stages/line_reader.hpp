#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace spillway {

inline constexpr std::size_t max_row_mebibytes = 16;

/// A place between two rows of a file.
struct file_position {
  std::uint64_t offset = 0;
  /// The CRC-32 of the bytes before it.
  std::uint32_t checksum = 0;
  /// The rows before it, empty ones included.
  std::uint64_t rows = 0;
};

/// Streams the lines of a UTF-8 file, which end in LF, CRLF or CR. Throws std::runtime_error,
/// naming the file.
class line_reader {
 public:
  explicit line_reader(std::filesystem::path file);

  /// Some of what `next` will give.
  [[nodiscard]] std::string_view ahead() const { return std::string_view(buffer_).substr(begin_); }
  /// The next line with its end, valid until the next call, or nothing at the end of the file. A
  /// line above `max_row_mebibytes` is cut somewhere past that.
  std::string_view next();

  /// `rows` is the caller's to count.
  [[nodiscard]] file_position position(std::uint64_t rows) const;
  /// Fails if the file has changed before that place.
  void seek(const file_position& place);

  [[noreturn]] void fail(std::string_view cause) const;

 private:
  void rewind();
  bool read_more();

  std::filesystem::path file_;
  std::ifstream stream_;
  std::string buffer_;
  /// Of the buffer's first byte.
  file_position buffer_start_;
  std::size_t begin_ = 0;
};

}  // namespace spillway
