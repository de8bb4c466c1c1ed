#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>

#include "picture.hpp"

namespace upscale {

/// `read_picture` for a file that begins like a PNG.
picture read_png(std::FILE* file);

/// Writes an RGB picture a little at a time, so that a stage can keep its steps short. The file
/// gets its name only once it is whole, and is durable by the last call: a stage that is done with
/// it may be committed, and one that is replayed just writes it again.
class png_writer {
 public:
  /// `rgb` must outlive the writer.
  png_writer(const picture& rgb, const std::filesystem::path& path);
  ~png_writer();

  /// A few milliseconds of the work. Returns whether more remains.
  bool write_some();

 private:
  struct encoder;
  std::unique_ptr<encoder> encoder_;
};

void write_png(const picture& rgb, const std::filesystem::path& path);
/// The content of such a file.
std::vector<std::uint8_t> encode_png(const picture& rgb);

}  // namespace upscale
