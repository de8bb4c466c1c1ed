#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/stages/line_reader.hpp"

namespace spillway {

struct csv_row {
  /// From 1, counting empty rows, as a spreadsheet shows it.
  std::size_t number = 0;
  /// Unquoted cells are trimmed.
  std::vector<std::string> cells;
};

/// The position of its first cell that is not empty, and the one after its last.
std::size_t first_filled(const csv_row& row);
std::size_t filled_width(const csv_row& row);
bool is_comment(const csv_row& row);
/// Whether it is labelled as a spreadsheet's closing total.
bool is_total(const csv_row& row);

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

  /// After the row that `next` gave last.
  [[nodiscard]] file_position position() const;
  /// Fails if the file has changed before that place.
  void seek(const file_position& place);

  [[noreturn]] void fail(std::string_view cause) const { lines_.fail(cause); }

 private:
  line_reader lines_;
  char separator_;
  std::unique_ptr<csv_tokenizer> tokenizer_;
  bool has_ended_ = false;
};

}  // namespace spillway
