#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace spillway {

/// Its text is the OS's reason where there is one, and otherwise SQLite's.
class database_error : public std::runtime_error {
 public:
  database_error(const std::string& reason, bool damaged)
      : std::runtime_error(reason), is_damage(damaged) {}

  /// The file is not a sound database.
  bool is_damage;
};

/// A connection to an SQLite file, for one thread at a time. It must not be open across a fork.
/// Every call throws database_error.
class database {
 public:
  enum class access { read, write };

  /// For writing, the file is made if there is none.
  database(const std::filesystem::path& file, access wanted);

  /// Any number of statements, without parameters.
  void execute(const char* statements);

 private:
  friend class statement;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

/// A prepared statement, which its database must outlive.
class statement {
 public:
  statement(database& of, const char* text);

  /// Starts afresh with these parameters, which must last until the final row has been read.
  template <class... Parameters>
  statement& with(const Parameters&... parameters) {
    reset();
    [[maybe_unused]] int position = 0;
    (bind(++position, parameters), ...);
    return *this;
  }
  /// For a statement that gives no rows.
  template <class... Parameters>
  void run(const Parameters&... parameters) {
    with(parameters...).next_row();
  }

  /// False when there are no more.
  bool next_row();
  // Columns count from 0, and what they give lasts until the next row.
  [[nodiscard]] std::int64_t number(int column) const;
  [[nodiscard]] std::string_view text(int column) const;
  [[nodiscard]] std::span<const std::byte> bytes(int column) const;

 private:
  void reset();
  void bind(int position, std::int64_t value);
  void bind(int position, std::string_view value);
  void bind(int position, std::span<const std::byte> value);

  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
};

}  // namespace spillway
