#include "runtime/journal/database.hpp"

#include <sqlite3.h>

#include <cerrno>
#include <system_error>

namespace spillway {
namespace {

/// For a reader such as `spillway status` to let go.
constexpr int busy_limit_ms = 10'000;

// SQLite keeps the OS's reason for some calls only, so it is taken from errno.
template <class Call>
int checked(sqlite3* const& connection, Call call) {
  errno = 0;
  const int result = call();
  const int cause = result == SQLITE_FULL ? ENOSPC : errno;
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) {
    return result;
  }
  const bool from_os = result == SQLITE_FULL || result == SQLITE_IOERR || result == SQLITE_CANTOPEN;
  throw database_error(
      from_os && cause != 0 ? std::generic_category().message(cause) : sqlite3_errmsg(connection),
      result == SQLITE_CORRUPT || result == SQLITE_NOTADB);
}

}  // namespace

database::database(const std::filesystem::path& file, access wanted)
    : handle_(nullptr, sqlite3_close) {
  const int flags =
      wanted == access::read ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
  sqlite3* opened = nullptr;
  checked(opened, [&] {
    const int result = sqlite3_open_v2(file.c_str(), &opened, flags | SQLITE_OPEN_NOMUTEX, nullptr);
    handle_.reset(opened);
    return result;
  });
  sqlite3_busy_timeout(opened, busy_limit_ms);
}

void database::execute(const char* statements) {
  checked(handle_.get(),
          [&] { return sqlite3_exec(handle_.get(), statements, nullptr, nullptr, nullptr); });
}

statement::statement(database& of, const char* text) : handle_(nullptr, sqlite3_finalize) {
  sqlite3_stmt* prepared = nullptr;
  checked(of.handle_.get(),
          [&] { return sqlite3_prepare_v2(of.handle_.get(), text, -1, &prepared, nullptr); });
  handle_.reset(prepared);
}

bool statement::next_row() {
  return checked(sqlite3_db_handle(handle_.get()), [&] { return sqlite3_step(handle_.get()); }) ==
         SQLITE_ROW;
}

std::int64_t statement::number(int column) const {
  return sqlite3_column_int64(handle_.get(), column);
}

std::string_view statement::text(int column) const {
  const std::span<const std::byte> content = bytes(column);
  return {reinterpret_cast<const char*>(content.data()), content.size()};
}

std::span<const std::byte> statement::bytes(int column) const {
  const auto* first = static_cast<const std::byte*>(sqlite3_column_blob(handle_.get(), column));
  return {first, static_cast<std::size_t>(sqlite3_column_bytes(handle_.get(), column))};
}

void statement::reset() { sqlite3_reset(handle_.get()); }

void statement::bind(int position, std::int64_t value) {
  checked(sqlite3_db_handle(handle_.get()),
          [&] { return sqlite3_bind_int64(handle_.get(), position, value); });
}

void statement::bind(int position, std::string_view value) {
  checked(sqlite3_db_handle(handle_.get()), [&] {
    // A null pointer would stand for NULL.
    return sqlite3_bind_text64(handle_.get(), position, value.empty() ? "" : value.data(),
                               value.size(), SQLITE_STATIC, SQLITE_UTF8);
  });
}

void statement::bind(int position, std::span<const std::byte> value) {
  checked(sqlite3_db_handle(handle_.get()), [&] {
    return sqlite3_bind_blob64(handle_.get(), position, value.data(), value.size(), SQLITE_STATIC);
  });
}

}  // namespace spillway
