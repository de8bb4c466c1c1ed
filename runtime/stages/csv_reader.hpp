#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace spillway {

struct csv_row {
  /// From 1, counting empty rows, as a spreadsheet shows it.
  std::size_t number = 0;
  /// Unquoted cells are trimmed.
  std::vector<std::string> cells;
};

class csv_tokenizer;

/// Streams the rows of a UTF-8 table whose cells are separated by commas, semicolons, tabs or bars.
/// Throws std::runtime_error, naming the file.
class csv_reader {
 public:
  explicit csv_reader(std::filesystem::path file);
  ~csv_reader();

  /// The next row that is not empty.
  std::optional<csv_row> next();
  [[nodiscard]] char separator() const { return separator_; }

 private:
  std::string read_block();
  [[noreturn]] void fail(const std::string& cause) const;

  std::filesystem::path file_;
  std::ifstream stream_;
  char separator_ = ',';
  std::unique_ptr<csv_tokenizer> tokenizer_;
  std::size_t bytes_without_a_row_ = 0;
  bool has_ended_ = false;
};

}  // namespace spillway
