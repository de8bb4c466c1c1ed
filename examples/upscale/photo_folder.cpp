#include "photo_folder.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "bicubic.hpp"

namespace upscale {

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  if (!is_directory(folder)) {
    return {folder};
  }
  std::vector<std::filesystem::path> entries(std::filesystem::directory_iterator(folder), {});
  std::sort(entries.begin(), entries.end());
  return entries;
}

picture original_of(picture photo, int longest_side) {
  const double scale = static_cast<double>(longest_side) / std::max(photo.width, photo.height);
  if (scale < 1) {
    const auto scaled = [&](int side) { return std::max<int>(1, std::lround(side * scale)); };
    photo = resized(photo, scaled(photo.width), scaled(photo.height));
  }
  const auto even = [](int side) { return std::max(2, side / 2 * 2); };
  return cropped(photo, {0, 0, even(photo.width), even(photo.height)});
}

std::string distinct_names::claim(const std::string& wanted) {
  for (int attempt = 1;; ++attempt) {
    std::string name = attempt == 1 ? wanted : wanted + "-" + std::to_string(attempt);
    std::string folded = name;
    std::transform(name.begin(), name.end(), folded.begin(),
                   [](unsigned char letter) { return std::tolower(letter); });
    if (taken_.insert(folded).second) {
      return name;
    }
  }
}

}  // namespace upscale
