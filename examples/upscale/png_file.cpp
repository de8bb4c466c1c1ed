#include "png_file.hpp"

#include <png.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#include "picture_file.hpp"

namespace upscale {
namespace {

void ignore_warning(png_structp /*png*/, png_const_charp /*text*/) {}

struct decoder {
  [[noreturn]] static void fail(png_structp png, png_const_charp text) {
    const bool truncated = std::feof(static_cast<std::FILE*>(png_get_error_ptr(png))) != 0;
    throw unusable_file(std::string("is a broken PNG: ") + (truncated ? "it ends early" : text));
  }

  explicit decoder(std::FILE* file)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, file, fail, ignore_warning)) {
    png_init_io(png, file);
  }
  decoder(const decoder&) = delete;
  decoder& operator=(const decoder&) = delete;
  ~decoder() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png;
  png_infop info = png_create_info_struct(png);
};

}  // namespace

picture read_png(std::FILE* file) {
  const decoder owner(file);
  const auto& [png, info] = owner;
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // Our own refusal says more.
  png_read_info(png, info);
  picture result =
      picture_to_decode(png_get_image_width(png, info), png_get_image_height(png, info));

  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  const png_color_16 white{0, 255, 255, 255, 255};  // In the depth of the result.
  png_set_background(png, &white, PNG_BACKGROUND_GAMMA_SCREEN, 0, 1.0);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  if (png_get_rowbytes(png, info) != result.offset(0, 1)) {
    throw unusable_file("is a PNG that libpng cannot turn into RGB");
  }
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < result.height; ++y) {
      png_read_row(png, row_to_decode(result, y), nullptr);
    }
  }
  png_read_end(png, info);  // eXIf may follow the pixels.

  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  return oriented(std::move(result), exif_orientation({exif, exif_size}));
}

struct png_writer::encoder {
  [[noreturn]] void fail() const {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
  [[noreturn]] static void fail_in_libpng(png_structp png, png_const_charp /*text*/) {
    static_cast<const encoder*>(png_get_error_ptr(png))->fail();
  }

  encoder(const picture& source, std::filesystem::path target)
      : rgb(source), path(std::move(target)) {}
  encoder(const encoder&) = delete;
  encoder& operator=(const encoder&) = delete;
  ~encoder() {
    png_destroy_write_struct(&png, &info);
    std::error_code already_renamed;
    std::filesystem::remove(unfinished, already_renamed);
  }

  const picture& rgb;
  std::filesystem::path path;
  std::filesystem::path unfinished = path.string() + ".part";
  open_file file;
  png_structp png =
      png_create_write_struct(PNG_LIBPNG_VER_STRING, this, fail_in_libpng, ignore_warning);
  png_infop info = png_create_info_struct(png);
  int next_row = 0;
};

png_writer::png_writer(const picture& rgb, const std::filesystem::path& path)
    : encoder_(std::make_unique<encoder>(rgb, path)) {
  encoder& out = *encoder_;
  out.file.reset(std::fopen(out.unfinished.c_str(), "wb"));
  if (!out.file) {
    out.fail();
  }
  png_init_io(out.png, out.file.get());
  // The defaults take several times as long, for slightly smaller files.
  png_set_compression_level(out.png, 1);
  png_set_filter(out.png, PNG_FILTER_TYPE_BASE, PNG_FILTER_UP);
  png_set_IHDR(out.png, out.info, rgb.width, rgb.height, 8, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  png_write_info(out.png, out.info);
}

png_writer::~png_writer() = default;

bool png_writer::write_some() {
  constexpr int pixels_at_a_time = 100'000;
  encoder& out = *encoder_;
  const int end = std::min(out.rgb.height, out.next_row + 1 + pixels_at_a_time / out.rgb.width);
  for (; out.next_row < end; ++out.next_row) {
    png_write_row(out.png, out.rgb.at(0, out.next_row));
  }
  if (end < out.rgb.height) {
    return true;
  }
  png_write_end(out.png, nullptr);
  if (std::fclose(out.file.release()) != 0) {
    out.fail();
  }
  make_durable(out.unfinished);
  std::filesystem::rename(out.unfinished, out.path);
  make_durable(absolute(out.path).parent_path());
  return false;
}

std::vector<std::uint8_t> encode_png(const picture& rgb) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(rgb.width),
                  .height = static_cast<png_uint_32>(rgb.height),
                  .format = PNG_FORMAT_RGB,
                  .flags = PNG_IMAGE_FLAG_FAST};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::vector<std::uint8_t> content(size);
  if (png_image_write_to_memory(&image, content.data(), &size, 0, rgb.samples.data(), 0, nullptr) ==
      0) {
    throw std::runtime_error(std::string("cannot encode a PNG: ") + image.message);
  }
  content.resize(size);
  return content;
}

void write_png(const picture& rgb, const std::filesystem::path& path) {
  png_writer writer(rgb, path);
  while (writer.write_some()) {
  }
}

}  // namespace upscale
