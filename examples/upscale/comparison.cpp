#include "comparison.hpp"

#include <algorithm>
#include <array>
#include <string_view>

namespace upscale {
namespace {

constexpr int label_height = 24;
constexpr int narrowest_column = 88;  // The longest label fits.
constexpr int gutter = 8;
constexpr std::uint8_t paper = 255;
constexpr std::uint8_t ink = 40;

// Just the letters that the labels need.
constexpr std::string_view letters = "BCEILNPRSTU";
constexpr int letter_width = 6;
constexpr std::array<std::string_view, 7> font{
    "####   ###  #####  ###  #     #   # ####  ####   #### ##### #   # ",
    "#   # #   # #       #   #     ##  # #   # #   # #       #   #   # ",
    "#   # #     #       #   #     ##  # #   # #   # #       #   #   # ",
    "####  #     ####    #   #     # # # ####  ####   ###    #   #   # ",
    "#   # #     #       #   #     #  ## #     # #       #   #   #   # ",
    "#   # #   # #       #   #     #  ## #     #  #      #   #   #   # ",
    "####   ###  #####  ###  ##### #   # #     #   # ####    #    ###  "};

picture lettering(std::string_view text) {
  picture result(static_cast<int>(text.size()) * letter_width, font.size(), 3, paper);
  for (int y = 0; y < result.height; ++y) {
    for (int x = 0; x < result.width; ++x) {
      if (font[y][letters.find(text[x / letter_width]) * letter_width + x % letter_width] == '#') {
        std::fill_n(result.at(x, y), 3, ink);
      }
    }
  }
  return result;
}

picture with_pixels_repeated(const picture& rgb) {
  picture result(2 * rgb.width, 2 * rgb.height, 3);
  for (int y = 0; y < result.height; ++y) {
    for (int x = 0; x < result.width; ++x) {
      std::copy_n(rgb.at(x / 2, y / 2), 3, result.at(x, y));
    }
  }
  return result;
}

}  // namespace

rectangle panel_area(int panel, int width, int height) {
  return {panel * (std::max(width, narrowest_column) + gutter), label_height, width, height};
}

picture comparison(const picture& input, const picture& bicubic, const picture& result) {
  const auto left_of = [&](int panel) { return panel_area(panel, result.width, 0).left; };
  picture sheet(left_of(3) - gutter, label_height + result.height, 3, paper);
  const auto show = [&](int panel, std::string_view label, const picture& content) {
    paste(with_pixels_repeated(lettering(label)), left_of(panel) + 4, 5, sheet);
    paste(content, left_of(panel), label_height, sheet);
  };
  show(0, "INPUT", with_pixels_repeated(input));
  show(1, "BICUBIC", bicubic);
  show(2, "RESULT", result);
  return sheet;
}

}  // namespace upscale
