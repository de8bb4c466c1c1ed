#include "picture_file.hpp"

#include <libexif/exif-data.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "jpeg_file.hpp"
#include "png_file.hpp"

namespace upscale {

namespace {

picture read_either_format(std::FILE* file) {
  std::string start(4, '\0');
  if (std::fread(start.data(), 1, start.size(), file) == 0 || std::fseek(file, 0, SEEK_SET) != 0) {
    throw unusable_file("is empty");
  }
  if (start.starts_with("\xFF\xD8\xFF")) {
    return read_jpeg(file);
  }
  if (start == "\x89PNG") {
    return read_png(file);
  }
  throw unusable_file("is neither a JPEG nor a PNG picture");
}

}  // namespace

void make_durable(const std::filesystem::path& path) {
  const open_file file(std::fopen(path.c_str(), "rb"));
  if (!file || fsync(fileno(file.get())) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

picture read_picture(const std::filesystem::path& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) {
    throw unusable_file("cannot be opened: " + error.message());
  }
  if (!is_regular_file(status)) {
    throw unusable_file(is_directory(status) ? "is a folder, and only the top one is read"
                                             : "is not a regular file");
  }
  const open_file file(std::fopen(path.c_str(), "rb"));
  if (!file) {
    throw unusable_file("cannot be opened: " + std::generic_category().message(errno));
  }
  return read_either_format(file.get());
}

picture decode_picture(std::span<const std::uint8_t> content) {
  const open_file file(fmemopen(const_cast<std::uint8_t*>(content.data()), content.size(), "rb"));
  if (!file) {
    throw unusable_file("is empty");
  }
  return read_either_format(file.get());
}

picture picture_to_decode(std::int64_t width, std::int64_t height) {
  if (width > most_pixels_a_side || height > most_pixels_a_side || width * height > most_pixels) {
    throw unusable_file("claims " + std::to_string(width) + " x " + std::to_string(height) +
                        " pixels, above the limit of " + std::to_string(most_pixels / 1'000'000) +
                        " megapixels and " + std::to_string(most_pixels_a_side) + " a side");
  }
  picture result(static_cast<int>(width), 0, 3);
  result.height = static_cast<int>(height);
  result.samples.reserve(result.offset(0, result.height));
  return result;
}

std::uint8_t* row_to_decode(picture& growing, int y) {
  if (growing.samples.size() < growing.offset(0, y + 1)) {
    growing.samples.resize(growing.offset(0, y + 1));
  }
  return growing.at(0, y);
}

int exif_orientation(std::span<const std::uint8_t> tiff) {
  std::vector<std::uint8_t> block{'E', 'x', 'i', 'f', 0, 0};
  block.resize(block.size() + tiff.size());
  std::copy_backward(tiff.begin(), tiff.end(), block.end());
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(
      exif_data_new_from_data(block.data(), block.size()), exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) {
    return 1;
  }
  return exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
}

}  // namespace upscale
