#include "deploy/control_channel.hpp"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstring>

// A note is its length, then MessagePack: unlike JSON, that carries an address's raw bytes.
namespace spillway::deploy {

using note_length = std::uint32_t;

void control_channel::send(control_kind kind, const json& body) {
  std::vector<std::uint8_t> frame(sizeof(note_length));
  json::to_msgpack(json::array({kind, body}), frame);
  const auto length = static_cast<note_length>(frame.size() - sizeof(note_length));
  std::memcpy(frame.data(), &length, sizeof(length));

  const std::scoped_lock lock(sending_);
  for (std::size_t done = 0; done < frame.size();) {
    const ssize_t sent = ::send(socket(), &frame[done], frame.size() - done, MSG_NOSIGNAL);
    if (sent >= 0) {
      done += sent;
    } else if (errno != EINTR) {
      return;
    }
  }
}

bool control_channel::has_room() const {
  pollfd room{.fd = socket(), .events = POLLOUT};
  return poll(&room, 1, 0) > 0;
}

std::vector<control_note> control_channel::take_arrived() {
  read_arrived();
  std::vector<control_note> notes;
  while (auto note = take_buffered()) {
    notes.push_back(*std::move(note));
  }
  return notes;
}

std::optional<control_note> control_channel::receive() {
  while (true) {
    if (auto note = take_buffered(); note || ended_) {
      return note;
    }
    pollfd arrival{.fd = socket(), .events = POLLIN};
    poll(&arrival, 1, -1);
    read_arrived();
  }
}

void control_channel::read_arrived() {
  int waiting = 0;
  ioctl(socket(), FIONREAD, &waiting);
  std::string bytes(waiting + 1, '\0');  // Never empty, so that reading nothing means the end.
  const ssize_t count = recv(socket(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) {
    unread_.append(bytes, 0, count);
  } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
    ended_ = true;
  }
}

std::optional<control_note> control_channel::take_buffered() {
  note_length length = 0;
  if (unread_.size() < sizeof(length)) {
    return std::nullopt;
  }
  std::memcpy(&length, unread_.data(), sizeof(length));
  if (unread_.size() - sizeof(length) < length) {
    return std::nullopt;
  }
  const auto* const first = reinterpret_cast<const std::uint8_t*>(unread_.data()) + sizeof(length);
  json note = json::from_msgpack(first, first + length);
  unread_.erase(0, sizeof(length) + length);
  return control_note{note.at(0).get<control_kind>(), std::move(note.at(1))};
}

}  // namespace spillway::deploy
