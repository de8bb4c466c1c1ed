#include "transport/credentials.hpp"

#include <sodium/core.h>
#include <sodium/randombytes.h>

#include <stdexcept>

namespace spillway::transport {

std::string make_secret() {
  if (sodium_init() < 0) {
    throw std::runtime_error("libsodium cannot start");
  }
  std::string secret(secret_bytes, '\0');
  randombytes_buf(secret.data(), secret.size());
  return secret;
}

}  // namespace spillway::transport
