#include "runtime/flow/gather_buffer.hpp"

#include <algorithm>

namespace spillway {

void gather_buffer::add(parcel part) {
  const auto own = std::ranges::find(part.marks, gatherer_, &group_mark::gatherer);
  if (own == part.marks.end()) {
    whole_.emplace_back().push_back(std::move(part));
    return;
  }
  const group_mark mark = *own;
  part.marks.erase(own);
  open_[mark.group].parts.push_back(std::move(part));
  add(mark);
}

void gather_buffer::add(const group_mark& spent) {
  group& open = open_[spent.group];
  open.tokens += spent.token;
  if (open.tokens != 0) {
    return;
  }
  if (!open.parts.empty()) {
    whole_.push_back(std::move(open.parts));
  }
  open_.erase(spent.group);
}

std::vector<parcel> gather_buffer::pop() {
  std::vector<parcel> parts = std::move(whole_.front());
  whole_.pop_front();
  return parts;
}

}  // namespace spillway
