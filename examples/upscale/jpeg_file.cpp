#include "jpeg_file.hpp"

#include <jpeglib.h>
// It needs jpeglib.h first.
#include <jerror.h>

#include <array>
#include <string>
#include <string_view>

#include "picture_file.hpp"

namespace upscale {
namespace {

/// Cameras and editors write about ten. Each costs a pass over the whole picture.
constexpr int most_scans = 500;

[[noreturn]] void fail(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  decoder->err->format_message(decoder, text.data());
  throw unusable_file(std::string("is a broken JPEG: ") + text.data());
}

/// libjpeg only warns of lost pixels, and paints them grey. Its other warnings are about quirks
/// of real cameras that harm no pixel.
void fail_if_pixels_are_lost(j_common_ptr decoder, int /*level*/) {
  switch (decoder->err->msg_code) {
    case JWRN_JPEG_EOF:
    case JWRN_HIT_MARKER:
    case JWRN_HUFF_BAD_CODE:
    case JWRN_MUST_RESYNC:
    case JWRN_BOGUS_PROGRESSION:
      fail(decoder);
    default:
      return;
  }
}

void limit_scans(j_common_ptr decoder) {
  if (reinterpret_cast<j_decompress_ptr>(decoder)->input_scan_number > most_scans) {
    throw unusable_file("has more than " + std::to_string(most_scans) + " progressive scans");
  }
}

int orientation_of(const jpeg_decompress_struct& decoder) {
  constexpr std::string_view exif("Exif\0\0", 6);
  for (const auto* marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view content(reinterpret_cast<const char*>(marker->data),
                                   marker->data_length);
    if (content.starts_with(exif)) {
      return exif_orientation(std::span(marker->data, marker->data_length).subspan(exif.size()));
    }
  }
  return 1;
}

/// CMYK JPEGs follow Adobe in storing 255 for no ink.
void inks_to_rgb(std::span<const std::uint8_t> inks, std::uint8_t* rgb) {
  for (std::size_t pixel = 0; pixel < inks.size(); pixel += 4) {
    for (int channel = 0; channel < 3; ++channel) {
      *rgb++ = (inks[pixel + channel] * inks[pixel + 3] + 127) / 255;
    }
  }
}

}  // namespace

picture read_jpeg(std::FILE* file) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = limit_scans};
  jpeg_decompress_struct decoder{.err = jpeg_std_error(&errors)};
  errors.error_exit = fail;
  errors.emit_message = fail_if_pixels_are_lost;
  jpeg_create_decompress(&decoder);
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(
      &decoder, jpeg_destroy_decompress);
  decoder.progress = &progress;
  jpeg_stdio_src(&decoder, file);
  jpeg_save_markers(&decoder, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);

  picture result = picture_to_decode(decoder.image_width, decoder.image_height);
  const bool has_inks = decoder.out_color_space == JCS_CMYK;
  if (!has_inks) {
    decoder.out_color_space = JCS_RGB;
  }
  jpeg_start_decompress(&decoder);
  std::vector<std::uint8_t> inks(has_inks ? 4 * result.width : 0);
  for (int y = 0; y < result.height; ++y) {
    std::uint8_t* rgb = row_to_decode(result, y);
    JSAMPROW row = has_inks ? inks.data() : rgb;
    jpeg_read_scanlines(&decoder, &row, 1);
    inks_to_rgb(inks, rgb);
  }
  return oriented(std::move(result), orientation_of(decoder));
}

}  // namespace upscale
