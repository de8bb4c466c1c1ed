#include "runtime/serving/frame_reader.hpp"

#include <unistd.h>

#include <cerrno>
#include <utility>

namespace spillway {

frame_reader::outcome frame_reader::read(int socket, const receiver& receive) {
  buffer_.resize(std::size_t{256} << 10);
  const ssize_t count = ::read(socket, buffer_.data(), buffer_.size());
  if (count <= 0) {
    return count < 0 && (errno == EAGAIN || errno == EINTR) ? outcome::nothing_yet : outcome::ended;
  }
  std::string_view unread(buffer_.data(), count);
  const auto fill = [&](std::string& part, std::size_t size) {
    const std::string_view taken = unread.substr(0, size - part.size());
    unread.remove_prefix(taken.size());
    return part.append(taken).size() == size;
  };
  while (fill(head_, sizeof(frame_))) {
    head_.copy(reinterpret_cast<char*>(&frame_), sizeof(frame_));
    body_.reserve(frame_.body_bytes);
    if (!fill(body_, frame_.body_bytes)) {
      break;
    }
    head_.clear();
    receive(frame_, std::exchange(body_, {}));
  }
  return outcome::some;
}

}  // namespace spillway
