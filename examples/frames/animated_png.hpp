#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "picture.hpp"
#include "picture_file.hpp"

namespace frames {

/// An RGB picture's rows, filtered and compressed as PNG holds them.
std::vector<std::uint8_t> png_data_of(const upscale::picture& rgb);

/// An animated PNG that grows frame by frame, and can be played after each. Browsers open it.
class animated_png {
 public:
  static constexpr int frames_per_second = 24;

  /// The size of the frames, and how far the file has got.
  struct mark {
    int width = 0;
    int height = 0;
    std::uint32_t frames = 0;
    std::uint64_t bytes = 0;
  };

  /// Cuts the file back to `kept`, which `make_durable` gave. With no frames, it begins afresh.
  animated_png(std::filesystem::path path, mark kept);

  void append(std::span<const std::uint8_t> png_data);
  [[nodiscard]] mark make_durable() const;

 private:
  void end_at(const mark& end);
  void write_at(std::uint64_t offset, std::string_view bytes);
  void expect(bool succeeded) const;

  std::filesystem::path path_;
  mark end_;
  upscale::open_file file_;
};

}  // namespace frames
