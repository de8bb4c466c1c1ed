#include "deploy/control_channel.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

// A note is its length, then MessagePack: unlike JSON, that carries an address's raw bytes.
namespace spillway::deploy {

control_channel::control_channel(descriptor in, descriptor out)
    : in_(std::move(in)), out_(std::move(out)) {}

void control_channel::watch(std::vector<pollfd>& descriptors) const {
  if (!ended_) {
    descriptors.push_back({.fd = in_.get(), .events = POLLIN});
  }
}

void control_channel::close() {
  in_.close();
  out_.close();
  ended_ = true;
}

void control_channel::seal(std::string_view token, std::string_view own_challenge,
                           std::string_view other_challenge) {
  sealer_.emplace(token, own_challenge, other_challenge);
  opener_.emplace(token, other_challenge, own_challenge);
}

void control_channel::send(control_kind kind, const json& body) {
  std::vector<std::uint8_t> frame = json::to_msgpack(json::array({kind, body}));
  const std::scoped_lock lock(sending_);
  if (sealer_) {
    frame = sealer_->seal(frame);
  }
  const auto length = static_cast<note_length>(frame.size());
  frame.insert(frame.begin(), sizeof(length), 0);
  std::memcpy(frame.data(), &length, sizeof(length));

  for (std::size_t done = 0; done < frame.size();) {
    const std::size_t left = frame.size() - done;
    const ssize_t sent = out_.get() >= 0 ? write(out(), &frame[done], left)
                                         : ::send(out(), &frame[done], left, MSG_NOSIGNAL);
    if (sent >= 0) {
      done += sent;
    } else if (errno != EINTR) {
      // After half a note nothing could be understood. What has come can still be read.
      shutdown(out(), errno == EAGAIN ? SHUT_RDWR : SHUT_WR);
      return;
    }
  }
}

bool control_channel::has_room() const {
  pollfd room{.fd = out(), .events = POLLOUT};
  return poll(&room, 1, 0) > 0;
}

std::optional<control_note> control_channel::take_next() {
  if (auto note = take_buffered()) {
    return note;
  }
  read_arrived();
  return take_buffered();
}

std::vector<control_note> control_channel::take_arrived() {
  read_arrived();
  std::vector<control_note> notes;
  while (auto note = take_buffered()) {
    notes.push_back(*std::move(note));
  }
  return notes;
}

std::optional<control_note> control_channel::receive(clock::time_point until) {
  while (true) {
    if (auto note = take_next(); note || ended_ || clock::now() >= until) {
      return note;
    }
    std::vector<pollfd> arrival;
    watch(arrival);
    wait_for_any(arrival, until);
  }
}

void control_channel::read_arrived() {
  pollfd arrival{.fd = in_.get(), .events = POLLIN};
  if (ended_ || poll(&arrival, 1, 0) <= 0) {
    return;
  }
  int waiting = 0;
  ioctl(in_.get(), FIONREAD, &waiting);
  std::string bytes(waiting + 1, '\0');  // Never empty, so that reading nothing means the end.
  const ssize_t count = read(in_.get(), bytes.data(), bytes.size());
  if (count > 0) {
    unread_.append(bytes, 0, count);
  } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
    ended_ = true;
  }
}

std::optional<control_note> control_channel::give_up() {
  unread_.clear();
  ended_ = true;
  return std::nullopt;
}

std::optional<control_note> control_channel::take_buffered() {
  if (!awaited_mark_.empty()) {
    const std::size_t found = unread_.find(awaited_mark_);
    if (found == std::string::npos) {
      return std::nullopt;
    }
    unread_.erase(0, found + std::exchange(awaited_mark_, {}).size());
  }
  note_length length = 0;
  if (unread_.size() < sizeof(length)) {
    return std::nullopt;
  }
  std::memcpy(&length, unread_.data(), sizeof(length));
  if (length > longest_note_) {
    return give_up();
  }
  if (unread_.size() - sizeof(length) < length) {
    return std::nullopt;
  }
  std::span content(reinterpret_cast<const std::uint8_t*>(unread_.data()) + sizeof(length), length);
  std::optional<std::vector<std::uint8_t>> opened;
  if (opener_) {
    opened = opener_->open(content);
    if (!opened) {
      return give_up();
    }
    content = *opened;
    accept_any_notes();
  }
  try {
    json note = json::from_msgpack(content.begin(), content.end());
    unread_.erase(0, sizeof(length) + length);
    return control_note{note.at(0).get<control_kind>(), std::move(note.at(1))};
  } catch (const json::exception&) {
    return give_up();
  }
}

void wait_for_any(std::vector<pollfd>& descriptors, control_channel::clock::time_point until) {
  using namespace std::chrono_literals;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<control_channel::clock::duration>(until - control_channel::clock::now(), 0s, 1h));
  poll(descriptors.data(), descriptors.size(), static_cast<int>(left.count()));
}

}  // namespace spillway::deploy
