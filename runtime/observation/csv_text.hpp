#pragma once

#include <string>
#include <string_view>

namespace spillway {

/// A cell that a spreadsheet shows as this text, and never takes for a formula.
inline std::string csv_text(std::string_view text) {
  const bool is_formula = !text.empty() && std::string_view("=+-@\t\r").find(text[0]) != text.npos;
  std::string cell = is_formula ? "'" : "";
  for (const char letter : text) {
    cell.append(letter == '"' ? 2 : 1, letter);
  }
  return cell.find_first_of(",;\t\"\r\n") == cell.npos ? cell : '"' + cell + '"';
}

}  // namespace spillway
