#include "runtime/stages/line_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "runtime/stages/checksum.hpp"

namespace spillway {
namespace {

constexpr std::size_t block_bytes = 65536;
constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

bool ends_line(char letter) { return letter == '\n' || letter == '\r'; }

}  // namespace

line_reader::line_reader(std::filesystem::path file)
    : file_(std::move(file)), stream_(file_, std::ios::binary) {
  read_more();
  if (buffer_.find('\0') != std::string::npos) {
    fail(
        "this is UTF-16, a workbook, compressed or not text at all, since it holds a NUL byte. "
        "Save it as text in UTF-8.");
  }
  begin_ = buffer_.starts_with(byte_order_mark) ? byte_order_mark.size() : 0;
}

std::string_view line_reader::next() {
  std::size_t length = 0;
  for (;;) {
    const std::string_view rest = ahead();
    length = std::find_if(rest.begin() + length, rest.end(), ends_line) - rest.begin();
    // The byte after a CR says whether the line's end goes on.
    if (length + 1 < rest.size() || length > max_row_mebibytes << 20 || !read_more()) {
      break;
    }
  }
  const std::string_view rest = ahead();
  const std::string_view line =
      rest.substr(0, length + (rest.substr(length).starts_with("\r\n") ? 2 : 1));
  begin_ += line.size();
  return line;
}

file_position line_reader::position(std::uint64_t rows) const {
  return {buffer_start_.offset + begin_,
          checksum_of(std::string_view(buffer_).substr(0, begin_), buffer_start_.checksum), rows};
}

void line_reader::seek(const file_position& place) {
  rewind();
  bool is_between_lines = true;
  while (buffer_start_.offset + begin_ < place.offset && read_more()) {
    begin_ = std::min<std::uint64_t>(buffer_.size(), place.offset - buffer_start_.offset);
    is_between_lines = ends_line(buffer_[begin_ - 1]) || place.rows == 0;
  }
  read_more();
  const file_position found = position(place.rows);
  // A last line that had no end may have grown since.
  if (found.offset != place.offset || found.checksum != place.checksum ||
      (!is_between_lines && !ahead().empty() && !ends_line(ahead().front()))) {
    fail(fmt::format(
        "its first {} rows have changed since they were read, so the run cannot go on from there. "
        "Put the file back as it was, or start a new run.",
        place.rows));
  }
}

void line_reader::rewind() {
  stream_.clear();
  stream_.seekg(0);
  buffer_.clear();
  buffer_start_ = {};
  begin_ = 0;
}

// Drops what has been given out. False at the end of the file.
bool line_reader::read_more() {
  buffer_start_ = position(0);
  buffer_.erase(0, std::exchange(begin_, 0));
  const std::size_t kept = buffer_.size();
  buffer_.resize(kept + block_bytes);
  stream_.read(buffer_.data() + kept, block_bytes);
  if (!stream_ && !stream_.eof()) {
    fail(std::strerror(errno));
  }
  buffer_.resize(kept + static_cast<std::size_t>(stream_.gcount()));
  return buffer_.size() > kept;
}

void line_reader::fail(std::string_view cause) const {
  throw std::runtime_error(fmt::format("{}: {}", file_.string(), cause));
}

}  // namespace spillway
