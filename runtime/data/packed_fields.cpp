#include "runtime/data/packed_fields.hpp"

#include <nlohmann/json.hpp>
#include <stdexcept>

namespace spillway {
namespace {

/// Above what a task may hold.
constexpr std::size_t max_depth = 128;

/// Stops the parser, which recurses, before deep nesting can overflow the stack.
class depth_check final : public json::json_sax_t {
 public:
  bool start_object(std::size_t /*size*/) override { return ++depth_ <= max_depth; }
  bool start_array(std::size_t size) override { return start_object(size); }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return end_object(); }
  bool parse_error(std::size_t, const std::string&, const json::exception&) override {
    return false;
  }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool key(string_t&) override { return true; }

 private:
  std::size_t depth_ = 0;
};

bool is_shallow(std::span<const std::uint8_t> packed) {
  depth_check check;
  // Each level takes at least a byte.
  return packed.size() <= max_depth || json::sax_parse(packed.data(), packed.data() + packed.size(),
                                                       &check, json::input_format_t::msgpack);
}

}  // namespace

std::vector<std::uint8_t> pack_fields(const task& of) { return json::to_msgpack(of.fields()); }

task unpack_fields(std::span<const std::uint8_t> packed) {
  if (is_shallow(packed)) {
    json fields = json::from_msgpack(packed.data(), packed.data() + packed.size(), /*strict=*/true,
                                     /*allow_exceptions=*/false);
    if (fields.is_object()) {
      return task(std::move(fields));
    }
  }
  throw std::runtime_error("a task's fields are damaged, or nest too deep");
}

}  // namespace spillway
