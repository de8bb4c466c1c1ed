#pragma once

#include <zlib.h>

#include <cstdint>
#include <string_view>

namespace spillway {

/// The CRC-32 of `bytes`, and of those before them whose CRC-32 is `so_far`.
inline std::uint32_t checksum_of(std::string_view bytes, std::uint32_t so_far = 0) {
  return bytes.empty()
             ? so_far
             : crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace spillway
