#include "transport/framing.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

// A first piece holds a `counts`, the header, every buffer's size, then the small buffers' bytes.
namespace spillway::transport {
namespace {

using word = std::uint64_t;

struct counts {
  word header_words;
  word buffers;
};

bool is_small(std::size_t bytes) { return bytes < large_buffer_bytes; }

void expect_intact(bool condition) {
  if (!condition) {
    throw std::runtime_error("a message's sizes disagree with its content");
  }
}

/// Removes `count` elements from the front of `rest`.
template <class T>
std::span<const std::byte> take(std::span<const std::byte>& rest, word count) {
  expect_intact(count <= rest.size() / sizeof(T));
  return std::exchange(rest, rest.subspan(count * sizeof(T))).first(count * sizeof(T));
}

std::vector<word> take_words(std::span<const std::byte>& rest, word count) {
  const auto bytes = take<word>(rest, count);
  std::vector<word> words(count);
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(words.data()));
  return words;
}

}  // namespace

std::size_t max_piece_bytes() {
  static const auto bytes =
      static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return bytes;
}

std::vector<gpu::buffer> split(const message& whole) {
  std::vector<word> sizes;
  std::size_t bytes = sizeof(counts) + (whole.header.size() + whole.buffers.size()) * sizeof(word);
  for (const gpu::buffer& part : whole.buffers) {
    sizes.push_back(part.size);
    bytes += is_small(part.size) ? part.size : 0;
  }

  std::vector<gpu::buffer> pieces{gpu::allocate_host(bytes)};
  std::byte* next = pieces.front().data.get();
  const auto append = [&](auto values) {
    next = std::ranges::copy(std::as_bytes(values), next).out;
  };
  const counts lengths{whole.header.size(), whole.buffers.size()};
  append(std::span(&lengths, 1));
  append(std::span(whole.header));
  append(std::span(sizes));
  for (const gpu::buffer& part : whole.buffers) {
    if (is_small(part.size)) {
      append(std::span(part.data.get(), part.size));
    } else {
      pieces.push_back(part);
    }
  }
  return pieces;
}

std::optional<message> assembler::add(gpu::buffer piece) {
  if (missing_.empty()) {
    begin(piece);
  } else {
    gpu::buffer& place = partial_.buffers[missing_.front()];
    expect_intact(piece.size == place.size);
    place = std::move(piece);
    missing_.pop_front();
  }
  return missing_.empty() ? std::optional(std::exchange(partial_, {})) : std::nullopt;
}

void assembler::begin(const gpu::buffer& first) {
  std::span<const std::byte> rest(first.data.get(), first.size);
  counts lengths{};
  std::ranges::copy(take<counts>(rest, 1), reinterpret_cast<std::byte*>(&lengths));
  partial_.header = take_words(rest, lengths.header_words);
  std::size_t room = max_piece_bytes();
  for (const word size : take_words(rest, lengths.buffers)) {
    if (is_small(size)) {
      // A copy is aligned, and lets one task outlive the rest without keeping their memory.
      const auto bytes = take<std::byte>(rest, size);
      std::ranges::copy(bytes, partial_.buffers.emplace_back(gpu::allocate_host(size)).data.get());
    } else {
      if (size > room) {
        throw std::runtime_error(fmt::format(
            "a message claims more bytes than the {} of this host's memory", max_piece_bytes()));
      }
      room -= size;
      missing_.push_back(partial_.buffers.size());
      partial_.buffers.push_back({.size = size});
    }
  }
  expect_intact(rest.empty());
}

}  // namespace spillway::transport
