#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "runtime/stages/record_reader.hpp"

namespace spillway {
namespace {

constexpr std::size_t max_depth = 100;
constexpr std::size_t checked_bytes = 65536;

/// Unlike the library's own builder, it neither rounds a long whole number nor drops a value whose
/// key is repeated, and it stops at a depth that tasks can carry.
class record_builder final : public json::json_sax_t {
 public:
  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& text) override {
    return text.find_first_not_of("-0123456789") == std::string::npos ? add(text) : add(value);
  }
  bool string(std::string& value) override { return add(value); }
  bool binary(json::binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    const auto [entry, is_new] = open_.back()->get_ref<json::object_t&>().try_emplace(name);
    slot_ = &entry->second;
    if (!is_new) {
      cause = fmt::format("has the key \"{:.60}\" twice. Rename one.", name);
    }
    return is_new;
  }

  bool parse_error(std::size_t at, const std::string& /*token*/,
                   const json::exception& error) override {
    // The library's own place always says line 1.
    std::string_view text = error.what();
    const std::size_t detail = text.find(" - ");
    text.remove_prefix(detail != std::string_view::npos ? detail + 3 : text.find("] ") + 2);
    cause = fmt::format(
        "is not valid JSON at byte {}: {:.200}. Each line must be one whole object, in UTF-8.", at,
        text);
    return false;
  }

  /// False if the line is refused.
  bool build(std::string_view line) {
    open_.clear();
    slot_ = &record;
    return json::sax_parse(line, this);
  }

  json record;
  /// Continues a sentence that begins with the line.
  std::string cause;

 private:
  bool add(json value) {
    if (!open_.empty() && open_.back()->is_array()) {
      slot_ = &open_.back()->emplace_back();
    }
    *slot_ = std::move(value);
    return true;
  }

  bool open(json empty) {
    if (open_.size() == max_depth) {
      cause = fmt::format("nests more than {} deep", max_depth);
      return false;
    }
    add(std::move(empty));
    open_.push_back(slot_);
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::vector<json*> open_;
  /// Where the next value of an object goes.
  json* slot_ = nullptr;
};

class json_records final : public record_reader {
 public:
  explicit json_records(const std::filesystem::path& file) : lines_(file) {
    const file_position start = lines_.position(0);
    while (bytes_read_ < checked_bytes && next()) {
    }
    seek(start);
  }

  std::optional<task> next() override {
    for (std::string_view line = lines_.next(); !line.empty(); line = lines_.next()) {
      ++lines_read_;
      bytes_read_ += line.size();
      const std::size_t first = line.find_first_not_of(" \t\r\n");
      if (first != std::string_view::npos) {
        return record_of(line, line[first]);
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] task save() const override { return state_at(lines_.position(lines_read_)); }
  void restore(const task& state) override { seek(position_in(state)); }

 private:
  void seek(const file_position& place) {
    lines_.seek(place);
    lines_read_ = place.rows;
  }

  task record_of(std::string_view line, char first) {
    if (first == '[') {
      fail(
          "begins an array, but each line must be an object. `jq -c '.[]'` turns an array of "
          "objects into such lines.");
    }
    if (line.size() > max_row_mebibytes << 20) {
      fail(fmt::format("is longer than {} MiB", max_row_mebibytes));
    }
    // The library takes it for the end of the text.
    if (line.find('\0') != std::string_view::npos) {
      fail("holds a NUL byte, as a crash can leave. Mend the line, or remove it.");
    }
    if (!builder_.build(line)) {
      fail(builder_.cause);
    }
    if (!builder_.record.is_object()) {
      fail(fmt::format(R"(is a bare {}, but each line must be an object, like {{"value": 1}})",
                       builder_.record.type_name()));
    }
    return task(std::move(builder_.record));
  }

  [[noreturn]] void fail(std::string_view cause) const {
    lines_.fail(fmt::format("line {} {}", lines_read_, cause));
  }

  line_reader lines_;
  record_builder builder_;
  std::uint64_t lines_read_ = 0;
  std::uint64_t bytes_read_ = 0;
};

}  // namespace

std::unique_ptr<record_reader> read_json_records(const std::filesystem::path& file) {
  return std::make_unique<json_records>(file);
}

}  // namespace spillway
