#include "benchmarks/chart.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace spillway::bench {
namespace {

constexpr int picture_width = 720;
constexpr int margin = 16;
constexpr int bars_begin = 250;
constexpr int longest_bar = 380;
constexpr int line_height = 26;

std::string text(double x, int y, const char* attributes, const std::string& content) {
  std::string escaped;
  for (const char letter : content) {
    escaped += letter == '&' ? "&amp;" : letter == '<' ? "&lt;" : std::string(1, letter);
  }
  return fmt::format("<text x='{:.0f}' y='{}' {}>{}</text>\n", x, y + 5, attributes, escaped);
}

/// A line across its end shows the range of the repeats.
std::string draw_bar(const row& shown, int y, double scale) {
  const figure& measured = shown.measured;
  const char* const colour = measured.label.starts_with("Spillway") ? "#1f6fd0" : "#a3acb6";
  const double range_end = bars_begin + scale * shown.values.back();
  return text(bars_begin - 8, y, "text-anchor='end'", measured.label) +
         fmt::format(
             "<rect x='{}' y='{}' width='{:.1f}' height='18' fill='{}'/>\n"
             "<path d='M{:.1f} {}H{:.1f}' stroke='#1f2328'/>\n",
             bars_begin, y - 9, std::max(scale * measured.value, 1.0), colour,
             bars_begin + scale * shown.values.front(), y, range_end) +
         text(range_end + 6, y, "", in_digits(measured.value));
}

}  // namespace

std::string draw_bars(const std::vector<row>& bars) {
  std::vector<std::string> titles;
  for (const row& each : bars) {
    if (std::ranges::count(titles, each.measured.chart) == 0) {
      titles.push_back(each.measured.chart);
    }
  }
  std::string body;
  int y = margin + line_height / 2;
  for (const std::string& title : titles) {
    std::vector<row> shown = bars;
    std::erase_if(shown, [&](const row& each) { return each.measured.chart != title; });
    double highest = 1e-9;
    for (const row& each : shown) {
      highest = std::max(highest, each.values.back());
    }
    body += text(margin, y, "font-weight='bold'", title);
    for (const row& each : shown) {
      body += draw_bar(each, y += line_height, longest_bar / highest);
    }
    y += line_height + margin;
  }
  return fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' "
      "font-size='14' fill='#1f2328'>\n<rect width='100%' height='100%' fill='white'/>\n{}</svg>\n",
      picture_width, y - line_height / 2, body);
}

}  // namespace spillway::bench
