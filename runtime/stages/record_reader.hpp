#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <spillway/task.hpp>
#include <string>

#include "runtime/stages/line_reader.hpp"
#include "runtime/stages/table_layout.hpp"

namespace spillway {

/// Streams the records of a file as tasks. Throws std::runtime_error, naming the file, the row and
/// the cause.
class record_reader {
 public:
  virtual ~record_reader() = default;

  virtual std::optional<task> next() = 0;
  /// What the user should know of rows that gave no task since the last call, or nothing.
  virtual std::string take_notice() { return {}; }

  /// The place after the last record given.
  [[nodiscard]] virtual task save() const = 0;
  /// Fails if the file has changed before that place.
  virtual void restore(const task& state) = 0;

 protected:
  static task state_at(const file_position& place);
  static file_position position_in(const task& state);
};

/// Each checks the start of the file.
std::unique_ptr<record_reader> read_csv_records(const std::filesystem::path& file,
                                                const table_options& wanted);
std::unique_ptr<record_reader> read_json_records(const std::filesystem::path& file);

}  // namespace spillway
