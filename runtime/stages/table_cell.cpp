#include "runtime/stages/table_cell.hpp"

#include <charconv>
#include <cmath>

#include "runtime/stages/text_scan.hpp"

namespace spillway {
namespace {

template <class Number>
std::optional<Number> read_whole_text(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<cell_number> read_in(std::string_view text, notation habit) {
  constexpr std::size_t longest_number = 400;
  // A plain space groups the digits of telephone numbers more often than thousands.
  const std::size_t gap = text.find(' ', text.find_first_not_of(' '));
  if (text.size() > longest_number || gap < text.find_last_not_of(' ')) {
    return std::nullopt;
  }
  const std::string plain = plain_number(tidied(text), habit).value_or("");
  if (const auto whole = read_whole_text<std::int64_t>(plain)) {
    return *whole;
  }
  const auto real = read_whole_text<double>(plain);
  if (!real) {
    return std::nullopt;
  }
  // 12.0 and 12 must be one key.
  constexpr double last_exact = 0x1p53;
  if (*real == std::trunc(*real) && std::abs(*real) <= last_exact) {
    return static_cast<std::int64_t>(*real);
  }
  return *real;
}

}  // namespace

std::optional<cell_number> read_number_cell(std::string_view text, std::optional<notation> habit) {
  if (const auto whole = read_whole_text<std::int64_t>(text)) {
    return *whole;
  }
  if (habit) {
    return read_in(text, *habit);
  }
  const auto american = read_in(text, notation::american);
  const auto european = read_in(text, notation::european);
  if (american && european && american != european) {
    return std::nullopt;
  }
  return american ? american : european;
}

std::optional<bool> read_boolean_cell(std::string_view text) {
  const std::string word = tidied(text);
  return word == "true" || word == "false" ? std::optional(word == "true") : std::nullopt;
}

bool is_identifier(std::string_view text) {
  constexpr std::size_t fewest_telephone_digits = 8;
  const bool has_plus = consume(text, "+");
  const bool has_minus = consume(text, "-");
  const std::string_view leading = take_digits(text);
  if (leading.size() < 2) {
    return false;
  }
  return (leading.front() == '0' && !has_minus) ||
         (text.empty() && ((has_plus && leading.size() >= fewest_telephone_digits) ||
                           !read_whole_text<std::int64_t>(leading)));
}

}  // namespace spillway
