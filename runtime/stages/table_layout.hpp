#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/stages/csv_reader.hpp"
#include "runtime/stages/table_cell.hpp"

namespace spillway {

/// What the user says of a table. Names match in any letter case.
struct table_options {
  /// Its row, or 0 if there is none.
  std::optional<std::size_t> header;
  /// Only these, under these spellings. With no header, the name of each.
  std::vector<std::string> columns;
  std::vector<std::string> text;
  std::vector<std::string> numbers;
  std::vector<std::string> times;
  std::optional<notation> habit;
};

/// The numbers are stored in checkpoints.
enum class column_kind {
  unwanted = 0,
  /// It has no name, and must stay empty.
  unnamed = 1,
  text = 2,
  boolean = 3,
  number = 4,
  /// The user says that it holds numbers, so 007 is 7.
  padded_number = 5,
  /// Nothing has shown whether the day or the month comes first.
  time = 6,
  month_first_time = 7,
  day_first_time = 8,
};

struct table_column {
  std::string name;
  column_kind kind = column_kind::text;
};

/// Where a table begins and what its columns hold.
struct table_layout {
  /// Its number is 0 if there is none.
  csv_row header;
  std::vector<table_column> columns;
  /// More than `columns` where rows end in a separator.
  std::size_t most_cells = 0;
  /// Unset if nothing has shown it.
  std::optional<notation> habit;

  /// Whether the row is meant as a record, rather than a title, a header or a comment.
  [[nodiscard]] bool holds_record(const csv_row& row) const;
  /// The start of a message about a cell.
  [[nodiscard]] std::string place(const csv_row& row, std::size_t column) const;
};

/// Works it out from the first rows of `file`, through which it fails.
table_layout find_layout(const std::vector<csv_row>& sample, const table_options& wanted,
                         const csv_reader& file);

}  // namespace spillway
