#include "runtime/server/reply_stream.hpp"

#include <fmt/format.h>

#include "runtime/base/mix.hpp"
#include "runtime/serving/reply_content.hpp"

namespace spillway::control {

void reply_stream::add(framed_reply piece) {
  const std::size_t bytes = piece.body.size() + sizeof(piece);
  const std::uint64_t from = piece.frame.span.from;
  if (from != joint_ && held_bytes_ + bytes > most_held_bytes) {
    throw unanswerable(503, fmt::format("more than {} MiB of the reply wait for an earlier piece",
                                        most_held_bytes >> 20));
  }
  held_bytes_ += early_.try_emplace(from, std::move(piece)).second ? bytes : 0;
}

std::optional<framed_reply> reply_stream::take() {
  while (auto next = early_.extract(joint_)) {
    framed_reply& piece = next.mapped();
    held_bytes_ -= piece.body.size() + sizeof(piece);
    joint_ = piece.frame.span.to;
    if (piece.frame.status == link_frame::no_content) {
      last_gap_ = piece.frame;
      continue;
    }
    if (piece.frame.status != 200) {
      throw unanswerable(piece.frame.status, cause_in(piece.body));
    }
    taken_ = {taken_.count + 1,
              mix(mix(taken_.digest + std::hash<std::string>()(piece.body)) + piece.frame.version)};
    if (taken_.count > sent_.count) {
      return std::move(piece);
    }
    if (taken_.count == sent_.count && taken_ != sent_) {
      joint_ = reply_span::last_joint;
      taken_ = {};
    }
  }
  if (is_complete() && taken_.count < sent_.count) {
    throw unanswerable(503,
                       "the run has recovered in the middle of this reply, and has not made "
                       "the same one again");
  }
  return std::nullopt;
}

void reply_stream::restart() {
  const tally sent = taken_.count > sent_.count ? taken_ : sent_;
  if (is_sent_whole() || sent.count == 0) {
    *this = {*model_, form_};
    return;
  }
  early_.clear();
  held_bytes_ = 0;
  joint_ = reply_span::first_joint;
  taken_ = {};
  sent_ = sent;
}

void reply_stream::open(const link_frame& first) {
  version_ = version_ > 0 ? version_ : first.version;
  if (is_openai(form_) && !openai_) {
    openai_.emplace(*model_, form_, first);
  }
}

std::string reply_stream::write(const framed_reply& piece) {
  open(piece.frame);
  joined_bytes_ += is_sent_whole() ? piece.body.size() : 0;
  if (joined_bytes_ > most_held_bytes) {
    throw unanswerable(500, fmt::format("the reply is longer than {} MiB, so ask for a stream",
                                        most_held_bytes >> 20));
  }
  return openai_ ? openai_->add(piece.body) : server_sent_event(piece.body);
}

std::string reply_stream::end() {
  open(last_gap_);
  return openai_ ? openai_->end() : "";
}

std::string reply_stream::error_event(int status, std::string_view cause) const {
  return server_sent_event(is_openai(form_) ? openai_error_body(status, cause) : error_body(cause));
}

}  // namespace spillway::control
