#include "animated_png.hpp"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

namespace frames {
namespace {

std::string big_endian(std::uint32_t number) {
  return {static_cast<char>(number >> 24U), static_cast<char>(number >> 16U),
          static_cast<char>(number >> 8U), static_cast<char>(number)};
}

std::string chunk(const std::string& type, const std::string& content) {
  const std::string body = type + content;
  return big_endian(content.size()) + body +
         big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

std::string header(const animated_png::mark& end) {
  const std::string eight_bit_rgb{8, 2, 0, 0, 0};
  constexpr std::uint32_t repeat_for_ever = 0;
  return "\x89PNG\r\n\x1A\n" +
         chunk("IHDR", big_endian(end.width) + big_endian(end.height) + eight_bit_rgb) +
         chunk("acTL", big_endian(end.frames) + big_endian(repeat_for_ever));
}

}  // namespace

std::vector<std::uint8_t> png_data_of(const upscale::picture& rgb) {
  constexpr std::uint8_t minus_the_row_above = 2;
  std::vector<std::uint8_t> rows;
  const std::size_t row_size = rgb.offset(0, 1);
  for (std::size_t at = 0; at < rgb.samples.size(); at += row_size) {
    rows.push_back(minus_the_row_above);
    for (std::size_t i = at; i < at + row_size; ++i) {
      rows.push_back(rgb.samples[i] - (at == 0 ? 0 : rgb.samples[i - row_size]));
    }
  }
  uLongf size = compressBound(rows.size());
  std::vector<std::uint8_t> data(size);
  if (compress2(data.data(), &size, rows.data(), rows.size(), Z_BEST_SPEED) != Z_OK) {
    throw std::bad_alloc();
  }
  data.resize(size);
  return data;
}

animated_png::animated_png(std::filesystem::path path, mark kept) : path_(std::move(path)) {
  kept.bytes = std::max<std::uint64_t>(kept.bytes, header(kept).size());
  if (kept.frames > 0 && (!exists(path_) || file_size(path_) < kept.bytes)) {
    throw std::runtime_error(path_.string() + " no longer holds the " +
                             std::to_string(kept.frames) +
                             " frames that were written to it. Put it back, or begin a new run");
  }
  file_.reset(std::fopen(path_.c_str(), kept.frames > 0 ? "r+b" : "wb"));
  expect(file_ && ftruncate(fileno(file_.get()), kept.bytes) == 0);
  end_at(kept);
}

void animated_png::append(std::span<const std::uint8_t> png_data) {
  const std::string data(png_data.begin(), png_data.end());
  // The first frame is also the still picture, whose data has no number in the sequence of chunks.
  const bool is_first = end_.frames == 0;
  const std::uint32_t sequence = is_first ? 0 : 2 * end_.frames - 1;
  const std::string whole_picture =
      big_endian(end_.width) + big_endian(end_.height) + std::string(8, 0);
  const std::string delay_and_no_blending{0, 1, 0, frames_per_second, 0, 0};
  const std::string frame =
      chunk("fcTL", big_endian(sequence) + whole_picture + delay_and_no_blending) +
      (is_first ? chunk("IDAT", data) : chunk("fdAT", big_endian(sequence + 1) + data));
  write_at(end_.bytes, frame);
  end_at({end_.width, end_.height, end_.frames + 1, end_.bytes + frame.size()});
}

animated_png::mark animated_png::make_durable() const {
  expect(fdatasync(fileno(file_.get())) == 0);
  return end_;
}

void animated_png::end_at(const mark& end) {
  write_at(end.bytes, chunk("IEND", ""));
  write_at(0, header(end));
  end_ = end;  // Last, so that trying a failed `append` again does not add its frame twice.
}

void animated_png::write_at(std::uint64_t offset, std::string_view bytes) {
  expect(fseeko(file_.get(), offset, SEEK_SET) == 0 &&
         std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size() &&
         std::fflush(file_.get()) == 0);
}

void animated_png::expect(bool succeeded) const {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  }
}

}  // namespace frames
