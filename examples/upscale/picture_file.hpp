#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>

#include "picture.hpp"

namespace upscale {

inline constexpr std::int64_t most_pixels = 250'000'000;
inline constexpr std::int64_t most_pixels_a_side = 65'500;

/// Why a file gives no picture. The text continues a sentence that begins with the file's name.
class unusable_file : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The upright RGB picture in a JPEG or PNG file, whatever the file is called. What is transparent
/// comes out white. Throws unusable_file.
picture read_picture(const std::filesystem::path& path);

/// The same for a file's content.
picture decode_picture(std::span<const std::uint8_t> content);

/// Waits until a file, or a folder's list of names, would survive a loss of power.
void make_durable(const std::filesystem::path& path);

// What the readers of the two formats share.

struct file_closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using open_file = std::unique_ptr<std::FILE, file_closer>;

/// A picture of this size with no rows yet, so that a file that only claims to be large costs no
/// memory. Refuses an absurd size.
picture picture_to_decode(std::int64_t width, std::int64_t height);
/// Row `y` of such a picture, added if it is the next.
std::uint8_t* row_to_decode(picture& growing, int y);

/// The orientation in an EXIF block that begins with its TIFF header, or 1 if it states none.
int exif_orientation(std::span<const std::uint8_t> tiff);

}  // namespace upscale
