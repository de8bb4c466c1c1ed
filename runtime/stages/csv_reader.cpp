#include "runtime/stages/csv_reader.hpp"

#include <csv.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <utility>

namespace spillway {

/// Turns blocks of text into rows, with libcsv.
class csv_tokenizer {
 public:
  explicit csv_tokenizer(char separator) {
    csv_init(&parser_, CSV_REPALL_NL);
    csv_set_delim(&parser_, separator);
    csv_set_blk_size(&parser_, 65536);
  }
  csv_tokenizer(const csv_tokenizer&) = delete;
  csv_tokenizer& operator=(const csv_tokenizer&) = delete;
  ~csv_tokenizer() { csv_free(&parser_); }

  void feed(std::string_view text) {
    if (csv_parse(&parser_, text.data(), text.size(), end_cell, end_row, this) != text.size()) {
      throw std::bad_alloc();  // The only way to fail outside strict mode.
    }
  }

  /// False if the text ended within quotes.
  bool finish() {
    csv_set_opts(&parser_, CSV_REPALL_NL | CSV_STRICT | CSV_STRICT_FINI);
    return csv_fini(&parser_, end_cell, end_row, this) == 0;
  }

  [[nodiscard]] std::size_t unfinished_row() const { return rows_ended_ + 1; }

  /// The complete rows that are not empty.
  std::deque<csv_row> rows;

 private:
  static void end_cell(void* text, std::size_t size, void* self) {
    static_cast<csv_tokenizer*>(self)->cells_.emplace_back(
        size == 0 ? "" : static_cast<const char*>(text), size);
  }

  static void end_row(int terminator, void* tokenizer) {
    csv_tokenizer& self = *static_cast<csv_tokenizer*>(tokenizer);
    const int previous = std::exchange(self.last_terminator_, terminator);
    if (previous == '\r' && terminator == '\n' && self.cells_.empty()) {
      return;
    }
    csv_row row{++self.rows_ended_, std::exchange(self.cells_, {})};
    if (!std::ranges::all_of(row.cells, &std::string::empty)) {
      self.rows.push_back(std::move(row));
    }
  }

  csv_parser parser_{};
  std::vector<std::string> cells_;
  std::size_t rows_ended_ = 0;
  int last_terminator_ = 0;
};

namespace {

constexpr std::size_t block_bytes = 65536;
constexpr std::size_t max_row_mebibytes = 16;

/// The longest run of rows that `separator` splits into equally many cells.
std::size_t even_rows(std::string_view sample, char separator) {
  csv_tokenizer tokenizer(separator);
  tokenizer.feed(sample);
  tokenizer.finish();
  std::size_t longest = 0;
  std::size_t run = 0;
  std::size_t width = 0;
  for (const csv_row& row : tokenizer.rows) {
    run = std::exchange(width, row.cells.size()) == row.cells.size() ? run + 1 : 1;
    longest = std::max(longest, width > 1 ? run : 0);
  }
  return longest;
}

/// The comma loses a tie, since it also appears within numbers.
char separator_of(std::string_view sample) {
  char best = ',';
  std::size_t most_rows = 1;
  for (const char candidate : {',', '|', ';', '\t'}) {
    if (const std::size_t rows = even_rows(sample, candidate); rows >= most_rows) {
      best = candidate;
      most_rows = rows;
    }
  }
  return best;
}

}  // namespace

csv_reader::csv_reader(std::filesystem::path file)
    : file_(std::move(file)), stream_(file_, std::ios::binary) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  std::string first = read_block();
  if (first.starts_with(byte_order_mark)) {
    first.erase(0, byte_order_mark.size());
  }
  if (first.find('\0') != std::string::npos) {
    fail("this is UTF-16, a workbook or not text at all. Save it as CSV in UTF-8.");
  }
  separator_ = separator_of(first);
  tokenizer_ = std::make_unique<csv_tokenizer>(separator_);
  tokenizer_->feed(first);
}

csv_reader::~csv_reader() = default;

std::optional<csv_row> csv_reader::next() {
  while (tokenizer_->rows.empty() && !has_ended_) {
    const std::string block = read_block();
    tokenizer_->feed(block);
    has_ended_ = block.empty();
    if (has_ended_ && !tokenizer_->finish()) {
      fail(fmt::format("row {} opens a quote that is never closed", tokenizer_->unfinished_row()));
    }
    bytes_without_a_row_ += block.size();
    if (bytes_without_a_row_ > max_row_mebibytes << 20) {
      fail(fmt::format("row {} is longer than {} MiB. Is a closing quote missing?",
                       tokenizer_->unfinished_row(), max_row_mebibytes));
    }
  }
  if (tokenizer_->rows.empty()) {
    return std::nullopt;
  }
  bytes_without_a_row_ = 0;
  csv_row row = std::move(tokenizer_->rows.front());
  tokenizer_->rows.pop_front();
  return row;
}

std::string csv_reader::read_block() {
  std::string block(block_bytes, '\0');
  stream_.read(block.data(), block_bytes);
  if (!stream_ && !stream_.eof()) {
    fail(std::strerror(errno));
  }
  block.resize(static_cast<std::size_t>(stream_.gcount()));
  return block;
}

void csv_reader::fail(const std::string& cause) const {
  throw std::runtime_error(fmt::format("{}: {}", file_.string(), cause));
}

}  // namespace spillway
