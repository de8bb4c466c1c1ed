#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "picture.hpp"

namespace upscale {

/// What lies directly in a folder, in sorted order. A file stands for itself.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

/// What the demo takes as the truth about a photo: reduced to at most `longest_side`, and without
/// an odd last row or column, so that it can be halved exactly.
picture original_of(picture photo, int longest_side);

/// Names for output files that differ even where the inputs differ only in extension or case.
class distinct_names {
 public:
  /// `wanted`, or else `wanted`-2, -3 and so on.
  std::string claim(const std::string& wanted);

 private:
  std::set<std::string> taken_;  // In lower case.
};

}  // namespace upscale
