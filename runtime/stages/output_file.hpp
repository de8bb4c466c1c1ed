#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace spillway {

/// A sink's file, which grows at its end and can go back to where it was committed. A device or a
/// pipe is only written to. Throws std::runtime_error, naming the file.
class output_file {
 public:
  struct mark {
    std::uint64_t bytes = 0;
    /// Of the last few, to tell this file from another of that name.
    std::uint32_t tail_checksum = 0;
  };

  /// Creates it if need be, and changes nothing in it. Call `cut_back` next.
  explicit output_file(std::filesystem::path path);
  output_file(const output_file&) = delete;
  output_file& operator=(const output_file&) = delete;
  ~output_file();

  void cut_back(const mark& end);
  /// Writes all of `text`, or leaves the file as it was.
  void append(std::string_view text);
  /// Makes what has been appended durable.
  mark commit();

 private:
  [[nodiscard]] std::uint32_t tail_checksum(std::uint64_t bytes) const;
  [[noreturn]] void fail(int cause) const;

  std::filesystem::path path_;
  bool is_stream_;
  int descriptor_;
  std::uint64_t bytes_ = 0;
  mark committed_;
  bool is_name_durable_ = false;
  /// The system reports a failed flush once, and has then dropped the data.
  int flush_error_ = 0;
};

}  // namespace spillway
