#pragma once

#include <zlib.h>

#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "picture_file.hpp"
#include "png_file.hpp"
#include "tests/support/files.hpp"

namespace spillway::test {

/// The frames of an animated PNG, each decoded by libpng as a still. Throws unless the checksums,
/// the sequence numbers, the count of frames and the file's end are all as the standard asks.
inline std::vector<upscale::picture> read_movie(const std::filesystem::path& path) {
  const std::string file = read_file(path);
  const auto expect = [&](bool holds, const std::string& what) {
    if (!holds) {
      throw std::runtime_error(path.string() + " has a wrong " + what);
    }
  };
  const auto number_at = [&](std::size_t at) {
    std::uint32_t number = 0;
    for (std::size_t i = at; i < at + 4; ++i) {
      number = number << 8U | static_cast<std::uint8_t>(file.at(i));
    }
    return number;
  };
  const auto checksum = [](const std::string& body) {
    return crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size());
  };
  const auto decoded = [&](const std::string& data) {
    constexpr std::size_t header_size = 33;
    constexpr std::size_t end_size = 12;
    std::string still = file.substr(0, header_size);
    const auto add_number = [&](std::uint32_t number) {
      for (int shift = 24; shift >= 0; shift -= 8) {
        still += static_cast<char>(number >> shift);
      }
    };
    add_number(data.size());
    still += "IDAT" + data;
    add_number(checksum("IDAT" + data));
    still += file.substr(file.size() - end_size);
    return upscale::read_png(upscale::open_file(fmemopen(still.data(), still.size(), "rb")).get());
  };

  std::vector<upscale::picture> frames;
  std::uint32_t promised = 0;
  std::uint32_t sequence = 0;
  std::string type;
  for (std::size_t at = 8; at < file.size(); at += 12 + number_at(at)) {
    expect(type != "IEND", "end");
    const std::string body = file.substr(at + 4, 4 + number_at(at));
    expect(checksum(body) == number_at(at + 4 + body.size()), "checksum");
    type = body.substr(0, 4);
    if (type == "acTL") {
      promised = number_at(at + 8);
    }
    if (type == "fcTL" || type == "fdAT") {
      expect(number_at(at + 8) == sequence++, "sequence number");
    }
    if (type == "IDAT" || type == "fdAT") {
      frames.push_back(decoded(body.substr(type == "IDAT" ? 4 : 8)));
    }
  }
  expect(type == "IEND" && frames.size() == promised, "count of frames");
  return frames;
}

/// How much closer `better` is to `truth` than `worse` is, in decibels of RGB PSNR.
inline double gain_db(const upscale::picture& better, const upscale::picture& worse,
                      const upscale::picture& truth) {
  return 10 * std::log10(mean_squared_error(worse, truth) / mean_squared_error(better, truth));
}

}  // namespace spillway::test
