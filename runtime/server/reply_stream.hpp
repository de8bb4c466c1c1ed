#pragma once

#include <map>
#include <optional>

#include "runtime/serving/inference_reply.hpp"
#include "runtime/serving/openai_reply.hpp"

namespace spillway::control {

/// A reply that comes in pieces, from any node. It puts them in order, and says what to send.
class reply_stream {
 public:
  /// For what waits for an earlier piece, or for the rest of a reply that is sent whole.
  static constexpr std::size_t most_held_bytes = std::size_t{64} << 20;

  /// `model` must outlive it.
  reply_stream(const std::string& model, request_form form) : model_(&model), form_(form) {}

  /// Throws unanswerable if it holds too much.
  void add(framed_reply piece);
  /// The next piece in order that is no gap and has not been seen before, if that has come. Throws
  /// unanswerable for an error, or if a request that was run again has given other pieces.
  std::optional<framed_reply> take();
  [[nodiscard]] bool is_complete() const { return joint_ == reply_span::last_joint; }
  /// Its request is run again from the start. What has been sent is passed over as it comes again.
  void restart();

  /// Both return what is to be sent now, which is nothing until the end for a whole reply.
  std::string write(const framed_reply& piece);
  std::string end();
  [[nodiscard]] std::string error_event(int status, std::string_view cause) const;
  [[nodiscard]] bool is_sent_whole() const { return openai_ && openai_->is_whole(); }
  /// That of its first piece.
  [[nodiscard]] std::uint64_t version() const { return version_; }

 private:
  /// Of the pieces so far.
  struct tally {
    std::uint64_t count = 0;
    std::uint64_t digest = 0;

    bool operator==(const tally&) const = default;
  };

  void open(const link_frame& first);

  const std::string* model_;
  request_form form_;
  /// By where their spans begin.
  std::map<std::uint64_t, framed_reply> early_;
  std::size_t held_bytes_ = 0;
  std::uint64_t joint_ = reply_span::first_joint;
  link_frame last_gap_;
  tally taken_;
  /// Before the last restart.
  tally sent_;
  std::optional<openai_reply> openai_;
  std::size_t joined_bytes_ = 0;
  std::uint64_t version_ = 0;
};

}  // namespace spillway::control
