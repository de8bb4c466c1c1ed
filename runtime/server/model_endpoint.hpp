#pragma once

#include <map>
#include <set>

#include "runtime/server/http_server.hpp"
#include "runtime/server/model_figures.hpp"
#include "runtime/server/reply_stream.hpp"
#include "runtime/serving/admission.hpp"
#include "runtime/serving/frame_reader.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway::control {

/// Where one model's callers wait. It keeps each request until it is answered, so that it can hand
/// it to the next generation.
class model_endpoint {
 public:
  /// What all the endpoints of a server share.
  struct numbering {
    /// A journal may hold answers, so no later server of the run may use a number again.
    std::uint64_t last =
        std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    /// What the nodes are yet to be told of the requests that they have.
    std::map<std::uint64_t, caller_state> news;
  };

  /// `numbers` must outlive it.
  model_endpoint(served_model model, numbering& numbers);

  [[nodiscard]] const served_model& model() const { return model_; }
  /// Nothing if its stages have all started.
  [[nodiscard]] std::optional<std::string> why_not_ready() const;
  /// Of a running report.
  void observe(const json& report);

  /// Answers at once, or later. Only `json_bytes` and `form` of `form` count.
  void take(http_exchange& exchange, link_frame form);

  /// `socket` does not block.
  void link_to_node(descriptor socket);
  /// Its requests go to the next link. One that may be to blame too often is answered with 500.
  void lose_link(bool may_blame_requests = true);
  void watch(std::vector<pollfd>& descriptors) const;
  [[nodiscard]] std::chrono::steady_clock::time_point due_at() const;
  /// Takes in the node's replies, and answers those who have waited too long.
  void receive(std::size_t most_reads = std::numeric_limits<std::size_t>::max());
  void send();

  /// Refuses new requests.
  void close() { is_closed_ = true; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] bool is_owed_nothing() const { return requests_.empty(); }
  void refuse_all(std::string_view cause);

  /// Its entry in a report's `models`.
  [[nodiscard]] json figures() const;

 private:
  struct request {
    http_exchange* exchange = nullptr;
    link_frame frame;
    /// As `admission::leave` takes it.
    std::optional<std::size_t> depth;
    /// What callers had seen when it came.
    std::uint64_t least_version = 0;
    /// Its entry in `time_outs_`.
    duration due = never;
    bool is_with_node = false;
    int losses = 0;
    int stale_replies = 0;

    // For a reply in pieces.
    std::unique_ptr<reply_stream> pieces = nullptr;
    /// Unset until the first. From then on it no longer counts for admission.
    std::optional<duration> last_piece_at = {};
    bool has_begun_stream = false;
    bool is_behind = false;
  };
  /// By number.
  using request_table = std::map<std::uint64_t, request>;

  [[nodiscard]] std::optional<http_response> refusal_at(duration now);
  void wait_for_node(request_table::iterator entry);
  void hear(const link_frame& frame, std::string body);
  /// True if it has older weights than some caller had seen, and has been dealt with.
  bool is_stale(request_table::iterator entry, std::uint64_t version);
  void pass_on_pieces(request_table::iterator entry);
  void time_piece(request& asked);
  void write(request_table::iterator entry, std::string events);
  void set_behind(request_table::iterator entry, bool is_behind);
  void set_due(request_table::iterator entry, duration due);
  void fail(request_table::iterator entry, int status, std::string_view cause);
  void answer(request_table::iterator entry, http_response response);
  http_exchange& remove(request_table::iterator entry, int status);

  served_model model_;
  numbering& numbers_;
  admission admission_;
  request_table requests_;
  /// When each request is given up, and its number.
  std::set<std::pair<duration, std::uint64_t>> time_outs_;
  std::optional<std::string> not_ready_ = "the model is starting";
  bool is_closed_ = false;
  /// From then on, requests wait for a stage that starts again.
  bool has_been_ready_ = false;
  int reports_not_ready_ = 0;

  descriptor link_;
  frame_reader replies_;
  std::set<std::uint64_t> unsent_;
  std::string outgoing_;
  std::size_t written_ = 0;

  std::uint64_t version_ = 0;
  model_figures figures_;
};

}  // namespace spillway::control
