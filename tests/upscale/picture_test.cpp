#include <gmock/gmock.h>
#include <jpeglib.h>
#include <png.h>
#include <sys/stat.h>
#include <zlib.h>

#include "comparison.hpp"
#include "photo_folder.hpp"
#include "picture_file.hpp"
#include "png_file.hpp"
#include "test_pictures.hpp"
#include "tests/support/files.hpp"

namespace upscale {
namespace {

using namespace std::string_literals;
using spillway::test::read_file;
using spillway::test::shared_path;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using bytes = std::vector<std::uint8_t>;

/// The expected values below are what Pillow 9.4 gives for this picture.
picture pattern(int width, int height) {
  picture result(width, height, 3);
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      for (int channel = 0; channel < 3; ++channel) {
        result.at(x, y)[channel] = x * x * 7 + y * y * 13 + x * y * 5 + channel * 85 + x * 31;
      }
    }
  }
  return result;
}

std::uint32_t checksum(const picture& source) {
  return crc32(0, source.samples.data(), source.samples.size());
}

TEST(bicubic, gives_pillows_samples) {
  EXPECT_THAT(halved(pattern(8, 6)).samples,
              ElementsAreArray({30,  124, 176, 135, 151, 73,  130, 107, 150, 132, 110, 119,
                                112, 177, 101, 160, 150, 144, 100, 126, 143, 107, 158, 118,
                                118, 129, 142, 118, 149, 163, 87,  170, 116, 129, 161, 121}));
  EXPECT_THAT(luma_of(doubled(pattern(3, 2))).samples,
              ElementsAreArray({66, 75, 95,  113, 125, 132, 69, 79, 101, 119, 132, 139,
                                76, 87, 110, 131, 144, 151, 79, 91, 116, 137, 151, 157}));
}

TEST(bicubic, gives_pillows_checksums_at_any_ratio) {
  const picture source = pattern(97, 61);
  EXPECT_EQ(checksum(resized(source, 48, 30)), 0x2329ece9);
  EXPECT_EQ(checksum(resized(source, 194, 122)), 0x62220c01);
  EXPECT_EQ(checksum(resized(source, 37, 23)), 0xdac154fe);
  EXPECT_EQ(checksum(resized(source, 97, 20)), 0xd5768d31);
  EXPECT_EQ(checksum(resized(source, 1, 1)), 0x77aba131);
  EXPECT_EQ(checksum(doubled(luma_of(source))), 0xd25548f5);
}

std::string big_endian(std::uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16),
          static_cast<char>(value >> 8), static_cast<char>(value)};
}

std::string exif_block(int orientation) {
  return "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s + static_cast<char>(orientation) +
         std::string(6, '\0');
}

std::string chunk(const std::string& type, const std::string& content) {
  const std::string body = type + content;
  return big_endian(content.size()) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

struct png_recipe {
  std::uint32_t width = 1;
  std::uint32_t height = 1;
  char colour = PNG_COLOR_TYPE_GRAY;
  char depth = 8;
  char interlace = PNG_INTERLACE_NONE;
  bytes rows = {0, 77};  // Each begins with its filter, 0.
  std::string before_pixels = {};
  std::string after_pixels = {};
};

std::string png_of(const png_recipe& recipe) {
  uLongf size = compressBound(recipe.rows.size());
  std::string packed(size, '\0');
  compress(reinterpret_cast<Bytef*>(packed.data()), &size, recipe.rows.data(), recipe.rows.size());
  return "\x89PNG\r\n\x1A\n" +
         chunk("IHDR", big_endian(recipe.width) + big_endian(recipe.height) +
                           std::string{recipe.depth, recipe.colour, 0, 0, recipe.interlace}) +
         recipe.before_pixels + chunk("IDAT", packed.substr(0, size)) + recipe.after_pixels +
         chunk("IEND", "");
}

std::string jpeg_of(picture source, bool progressive = false, int orientation = 1) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct encoder{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&encoder);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&encoder, &buffer, &size);
  encoder.image_width = source.width;
  encoder.image_height = source.height;
  encoder.input_components = source.channels;
  encoder.in_color_space =
      source.channels == 1 ? JCS_GRAYSCALE : (source.channels == 3 ? JCS_RGB : JCS_CMYK);
  jpeg_set_defaults(&encoder);
  jpeg_set_quality(&encoder, 100, TRUE);
  if (progressive) {
    jpeg_simple_progression(&encoder);
  }
  jpeg_start_compress(&encoder, TRUE);
  for (const std::string& marker :
       {"XMP shares this marker"s, "Exif\0\0"s + exif_block(orientation)}) {
    jpeg_write_marker(&encoder, JPEG_APP0 + 1, reinterpret_cast<const JOCTET*>(marker.data()),
                      marker.size());
  }
  for (int y = 0; y < source.height; ++y) {
    JSAMPROW row = source.at(0, y);
    jpeg_write_scanlines(&encoder, &row, 1);
  }
  jpeg_finish_compress(&encoder);
  jpeg_destroy_compress(&encoder);
  std::string result(buffer, buffer + size);
  std::free(buffer);
  return result;
}

std::string fault_of(const std::filesystem::path& path) {
  try {
    read_picture(path);
  } catch (const unusable_file& fault) {
    return fault.what();
  }
  return "";
}

class picture_file : public testing::Test {
 protected:
  // One name for both formats, since the content decides.
  picture read(const std::string& content) { return read_picture(folder.write("a.JPG", content)); }
  bytes samples(const png_recipe& recipe) { return read(png_of(recipe)).samples; }
  std::string fault(const std::string& content) { return fault_of(folder.write("a.JPG", content)); }

  spillway::test::scratch_folder folder;
};

TEST_F(picture_file, comes_out_upright_in_all_eight_orientations) {
  const std::vector<bytes> upright{{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1},
                                   {4, 5, 6, 1, 2, 3}, {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3},
                                   {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  const picture stored = read(jpeg_of(discs(40, 24)));
  for (int orientation = 1; orientation <= 8; ++orientation) {
    SCOPED_TRACE(orientation);
    for (auto place : {&png_recipe::before_pixels, &png_recipe::after_pixels}) {
      png_recipe recipe{.width = 3, .height = 2, .rows = {0, 1, 2, 3, 0, 4, 5, 6}};
      recipe.*place = chunk("eXIf", exif_block(orientation));
      const picture png = read(png_of(recipe));
      EXPECT_EQ(png.width, orientation < 5 ? 3 : 2);
      EXPECT_EQ(luma_of(png).samples, upright[orientation - 1]);
    }
    EXPECT_EQ(read(jpeg_of(discs(40, 24), false, orientation)), oriented(stored, orientation));
  }
  EXPECT_EQ(read(jpeg_of(discs(40, 24), false, 0)), stored);
}

TEST_F(picture_file, reads_every_kind_of_png) {
  EXPECT_THAT(samples({}), ElementsAre(77, 77, 77));
  EXPECT_THAT(samples({.width = 2, .depth = 1, .rows = {0, 0x80}}),
              ElementsAre(255, 255, 255, 0, 0, 0));
  EXPECT_THAT(
      samples({.colour = PNG_COLOR_TYPE_RGB, .depth = 16, .rows = {0, 9, 9, 128, 128, 255, 255}}),
      ElementsAre(9, 128, 255));
  EXPECT_THAT(samples({.colour = PNG_COLOR_TYPE_PALETTE,
                       .rows = {0, 1},
                       .before_pixels = chunk("PLTE", "abcdef")}),
              ElementsAre('d', 'e', 'f'));
  const png_recipe interlaced{
      .width = 2, .height = 2, .interlace = PNG_INTERLACE_ADAM7, .rows = {0, 10, 0, 20, 0, 30, 40}};
  EXPECT_THAT(luma_of(read(png_of(interlaced))).samples, ElementsAre(10, 20, 30, 40));
}

TEST_F(picture_file, shows_what_is_transparent_on_white) {
  EXPECT_THAT(
      samples({.width = 2, .colour = PNG_COLOR_TYPE_RGBA, .rows = {0, 1, 2, 3, 0, 0, 0, 255, 128}}),
      ElementsAre(255, 255, 255, 127, 127, 255));
  EXPECT_THAT(samples({.colour = PNG_COLOR_TYPE_GA, .depth = 16, .rows = {0, 5, 5, 0, 0}}),
              ElementsAre(255, 255, 255));
  EXPECT_THAT(samples({.depth = 4, .rows = {0, 0x30}, .before_pixels = chunk("tRNS", "\0\x03"s)}),
              ElementsAre(255, 255, 255));
  EXPECT_THAT(samples({.colour = PNG_COLOR_TYPE_PALETTE,
                       .rows = {0, 0},
                       .before_pixels = chunk("PLTE", "abc") + chunk("tRNS", "\0"s)}),
              ElementsAre(255, 255, 255));
}

TEST_F(picture_file, reads_every_kind_of_jpeg) {
  const picture photo = discs(50, 31);
  EXPECT_LT(mean_squared_error(luma_of(read(jpeg_of(photo))), luma_of(photo)), 2);
  EXPECT_EQ(read(jpeg_of(photo, true)), read(jpeg_of(photo)));
  EXPECT_EQ(read(jpeg_of(photo) + "a phone's video clip"), read(jpeg_of(photo)));
  EXPECT_THAT(read(jpeg_of(picture(1, 1, 1, 90))).samples, ElementsAre(90, 90, 90));
  picture inks(1, 1, 4);
  inks.samples = {255, 0, 102, 200};
  EXPECT_THAT(read(jpeg_of(inks)).samples, ElementsAre(200, 0, 80));
}

TEST_F(picture_file, reads_what_it_wrote) {
  const picture large = pattern(700, 400);  // Several calls of write_some.
  write_png(large, folder.path() / "a.png");
  EXPECT_EQ(read_picture(folder.path() / "a.png"), large);
  EXPECT_THAT(entries_of(folder.path()), ElementsAre(folder.path() / "a.png"));
  EXPECT_THROW(write_png(large, folder.path() / "absent/a.png"), std::system_error);
}

TEST_F(picture_file, refuses_a_file_cut_short_anywhere) {
  write_png(discs(40, 40), folder.path() / "a.png");
  for (const std::string& whole :
       {jpeg_of(discs(40, 40)), jpeg_of(discs(40, 40), true), read_file(folder.path() / "a.png")}) {
    for (std::size_t size = 4; size + 16 < whole.size(); size += 37) {
      EXPECT_THAT(fault(whole.substr(0, size)), HasSubstr("is a broken")) << size;
    }
  }
}

TEST_F(picture_file, says_why_a_stray_is_no_picture) {
  EXPECT_EQ(fault(""), "is empty");
  EXPECT_EQ(fault("notes"), "is neither a JPEG nor a PNG picture");
  EXPECT_THAT(fault_of(folder.path()), HasSubstr("is a folder"));
  std::filesystem::create_symlink("absent", folder.path() / "link");
  EXPECT_THAT(fault_of(folder.path() / "link"), HasSubstr("cannot be opened"));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_EQ(fault_of(folder.path() / "pipe"), "is not a regular file");
}

TEST_F(picture_file, refuses_an_absurd_size_from_the_header_alone) {
  EXPECT_THAT(fault(png_of({.width = 20'000, .height = 20'000})), HasSubstr("20000 x 20000"));
  EXPECT_THAT(fault(png_of({.width = 2'000'000'000})), HasSubstr("above the limit"));
  std::string jpeg = jpeg_of(discs(8, 8));
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, big_endian(60'000U << 16 | 50'000U));
  EXPECT_THAT(fault(jpeg), HasSubstr("50000 x 60000"));
}

TEST(real_pictures, pngsuite_is_read_but_for_its_invalid_files) {
  const auto suite = shared_path("data/pngsuite");
  if (!exists(suite)) {
    GTEST_SKIP() << "needs " << suite;
  }
  for (const auto& path : entries_of(suite)) {
    const std::string name = path.filename();
    const bool valid = path.extension() == ".png" && !name.starts_with('x');
    EXPECT_EQ(fault_of(path).empty(), valid) << name << ' ' << fault_of(path);
    if (name.starts_with("basi")) {
      EXPECT_EQ(read_picture(path), read_picture(suite / ("basn" + name.substr(4)))) << name;
    }
  }
}

TEST(real_pictures, one_landscape_in_eight_orientations_looks_alike) {
  const auto landscapes = shared_path("data/exif-orientation");
  if (!exists(landscapes)) {
    GTEST_SKIP() << "needs " << landscapes;
  }
  const auto thumbnail = [&](int orientation) {
    return original_of(
        read_picture(landscapes / ("Landscape_" + std::to_string(orientation) + ".jpg")), 90);
  };
  const picture upright = thumbnail(1);
  for (int orientation = 2; orientation <= 8; ++orientation) {
    const picture turned = thumbnail(orientation);
    ASSERT_EQ(std::pair(turned.width, turned.height), std::pair(90, 60));
    EXPECT_LT(mean_squared_error(turned, upright), 100) << orientation;  // Each shows its number.
  }
}

TEST(photo_folder, originals_are_limited_in_size_and_even) {
  const auto size_of = [](int width, int height) {
    const picture original = original_of(pattern(width, height), 100);
    return std::pair(original.width, original.height);
  };
  EXPECT_EQ(size_of(300, 200), std::pair(100, 66));
  EXPECT_EQ(size_of(1, 900), std::pair(2, 100));
  EXPECT_EQ(size_of(1, 1), std::pair(2, 2));
  EXPECT_EQ(original_of(pattern(51, 33), 100), pattern(50, 32));
}

TEST(photo_folder, names_never_collide) {
  distinct_names names;
  EXPECT_EQ(names.claim("cat"), "cat");
  EXPECT_EQ(names.claim("Cat"), "Cat-2");
  EXPECT_EQ(names.claim("cat-2"), "cat-2-2");
}

TEST(comparison_sheet, shows_each_picture_in_its_panel_under_a_label_of_its_own) {
  const picture sheet =
      comparison(picture(1, 1, 3, 10), picture(2, 2, 3, 20), picture(2, 2, 3, 30));
  std::set<bytes> labels;
  for (int panel = 0; panel < 3; ++panel) {
    const rectangle area = panel_area(panel, 2, 2);
    EXPECT_EQ(cropped(sheet, area), picture(2, 2, 3, 10 + 10 * panel));
    labels.insert(cropped(sheet, {area.left, 0, 80, area.top}).samples);
  }
  EXPECT_EQ(labels.size(), 3);
}

}  // namespace
}  // namespace upscale
