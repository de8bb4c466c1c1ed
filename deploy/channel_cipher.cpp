#include "deploy/channel_cipher.hpp"

#include <fmt/format.h>
#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_secretbox.h>
#include <sodium/utils.h>

namespace spillway::deploy {

channel_cipher::channel_cipher(std::string_view token, std::string_view senders_challenge,
                               std::string_view receivers_challenge) {
  static_assert(sizeof(key_) == crypto_auth_hmacsha256_BYTES);
  static_assert(sizeof(key_) == crypto_secretbox_KEYBYTES);
  static_assert(sizeof(nonce_) == crypto_secretbox_NONCEBYTES);
  const std::string link = fmt::format("spillway channel {} {}{}", senders_challenge.size(),
                                       senders_challenge, receivers_challenge);
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, reinterpret_cast<const std::uint8_t*>(token.data()),
                              token.size());
  crypto_auth_hmacsha256_update(&state, reinterpret_cast<const std::uint8_t*>(link.data()),
                                link.size());
  crypto_auth_hmacsha256_final(&state, key_.data());
}

std::vector<std::uint8_t> channel_cipher::seal(std::span<const std::uint8_t> plain) {
  std::vector<std::uint8_t> sealed(plain.size() + crypto_secretbox_MACBYTES);
  sodium_increment(nonce_.data(), nonce_.size());
  crypto_secretbox_easy(sealed.data(), plain.data(), plain.size(), nonce_.data(), key_.data());
  return sealed;
}

std::optional<std::vector<std::uint8_t>> channel_cipher::open(
    std::span<const std::uint8_t> sealed) {
  std::vector<std::uint8_t> plain(sealed.size());
  sodium_increment(nonce_.data(), nonce_.size());
  if (crypto_secretbox_open_easy(plain.data(), sealed.data(), sealed.size(), nonce_.data(),
                                 key_.data()) != 0) {
    return std::nullopt;
  }
  plain.resize(sealed.size() - crypto_secretbox_MACBYTES);
  return plain;
}

}  // namespace spillway::deploy
