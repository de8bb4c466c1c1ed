#include "runtime/journal/record_table.hpp"

#include <algorithm>

#include "runtime/journal/record.hpp"

namespace spillway {
namespace {

constexpr std::size_t piece_bytes = std::size_t{1} << 20;

}  // namespace

record_table::record_table(database& store)
    : put_piece_(store,
                 "INSERT INTO records VALUES (?, ?, ?, ?, ?) "
                 "ON CONFLICT DO UPDATE SET bytes = excluded.bytes"),
      drop_pieces_(store,
                   "DELETE FROM records WHERE stage = ? AND kind = ? AND name = ? AND piece >= ?"),
      select_(store,
              "SELECT name, bytes FROM records WHERE stage = ? AND kind = ? ORDER BY name, piece") {
}

void record_table::put(std::string_view stage, kind of, const saved_instance& content) {
  const auto kind_number = static_cast<std::int64_t>(of);
  std::int64_t pieces = 0;
  const auto flush = [&] {
    put_piece_.run(stage, kind_number, content.name, pieces++, std::span<const std::byte>(piece_));
    piece_.clear();
  };
  if (!content.is_gone()) {
    piece_.clear();
    write_record(content, [&](std::span<const std::byte> bytes) {
      while (!bytes.empty()) {
        if (piece_.size() == piece_bytes) {
          flush();
        }
        const auto part = bytes.first(std::min(bytes.size(), piece_bytes - piece_.size()));
        piece_.insert(piece_.end(), part.begin(), part.end());
        bytes = bytes.subspan(part.size());
      }
    });
    flush();
  }
  drop_pieces_.run(stage, kind_number, content.name, pieces);
}

std::vector<saved_instance> record_table::read_all(std::string_view stage, kind of) {
  std::vector<saved_instance> all;
  select_.with(stage, static_cast<std::int64_t>(of));
  while (select_.next_row()) {
    const std::string name(select_.text(0));
    std::span<const std::byte> unread = select_.bytes(1);
    const auto take = [&](std::span<std::byte> wanted) {
      while (!wanted.empty()) {
        if (unread.empty()) {
          if (!select_.next_row() || select_.text(0) != name) {
            throw std::runtime_error("it is cut short");
          }
          unread = select_.bytes(1);
        }
        const std::size_t count = std::min(wanted.size(), unread.size());
        std::copy_n(unread.data(), count, wanted.data());
        wanted = wanted.subspan(count);
        unread = unread.subspan(count);
      }
    };
    try {
      all.push_back(read_record(take));
    } catch (const database_error&) {
      throw;
    } catch (const std::bad_alloc&) {
      throw database_error("there is too little memory for the state that it holds", false);
    } catch (const std::exception& error) {
      throw database_error("a record of stage \"" + std::string(stage) + "\": " + error.what(),
                           true);
    }
    all.back().name = name;
  }
  return all;
}

}  // namespace spillway
