#include "transport/seal_key.hpp"

#include <fmt/format.h>
#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_shorthash_siphash24.h>
#include <sodium/crypto_verify_16.h>

namespace spillway::transport {
namespace {

const unsigned char* raw(const void* bytes) { return static_cast<const unsigned char*>(bytes); }

}  // namespace

seal_key::seal_key(const credentials& run, int sender, int receiver, std::string_view challenge) {
  static_assert(sizeof(key_) == crypto_auth_hmacsha256_BYTES);
  const std::string link =
      fmt::format("spillway seal {} {} {} {}", run.run_id, sender, receiver, challenge);
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, raw(run.token.data()), run.token.size());
  crypto_auth_hmacsha256_update(&state, raw(link.data()), link.size());
  crypto_auth_hmacsha256_final(&state, key_.data());
}

// SipHash, because every message pays for this twice.
seal seal_key::seal_of(std::span<const std::byte> content) const {
  static_assert(sizeof(seal) == crypto_shorthash_siphashx24_BYTES);
  static_assert(sizeof(key_) >= crypto_shorthash_siphashx24_KEYBYTES);
  seal result{};
  crypto_shorthash_siphashx24(result.data(), raw(content.data()), content.size(), key_.data());
  return result;
}

bool seal_key::made(const seal& shown, std::span<const std::byte> content) const {
  return crypto_verify_16(shown.data(), seal_of(content).data()) == 0;
}

}  // namespace spillway::transport
