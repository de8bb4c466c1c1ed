#include "runtime/workers/attachments.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace spillway::workers {
namespace {

/// Copying so many costs less than a system call of their own.
constexpr std::size_t most_copied_bytes = 4096;

void expect_attachment(bool is_there) {
  if (!is_there) {
    throw std::runtime_error("a message between a node and its worker lacks an attachment");
  }
}

template <class T>
T take_first(std::list<T>& from) {
  expect_attachment(!from.empty());
  T first = std::move(from.front());
  from.pop_front();
  return first;
}

}  // namespace

void attachments::add_raw(const void* first, std::size_t size) {
  const auto* const begin = static_cast<const std::uint8_t*>(first);
  records.reserve(512);
  records.insert(records.end(), begin, begin + size);
}

const std::uint8_t* attachments::take_raw(std::size_t size) {
  expect_attachment(size <= records.size() - records_taken);
  return records.data() + std::exchange(records_taken, records_taken + size);
}

void attachments::add_text(std::string_view text) {
  add(text.size());
  add_raw(text.data(), text.size());
}

std::string_view attachments::take_text() {
  const auto size = take<std::size_t>();
  return {reinterpret_cast<const char*>(take_raw(size)), size};
}

void attachments::add_bytes(gpu::buffer run) {
  add(run.size);
  if (run.size <= most_copied_bytes) {
    add_raw(run.data.get(), run.size);
  } else {
    bytes.push_back(std::move(run));
  }
}

gpu::buffer attachments::take_bytes() {
  const auto size = take<std::size_t>();
  if (size > most_copied_bytes) {
    return take_first(bytes);
  }
  gpu::buffer copy = gpu::allocate_host(size);
  std::copy_n(take_raw(size), size, reinterpret_cast<std::uint8_t*>(copy.data.get()));
  return copy;
}

descriptor attachments::take_file() { return take_first(files); }

void attachments::append(attachments&& more) {
  add_raw(more.records.data(), more.records.size());
  bytes.splice(bytes.end(), more.bytes);
  files_to_send.insert(files_to_send.end(), more.files_to_send.begin(), more.files_to_send.end());
}

}  // namespace spillway::workers
