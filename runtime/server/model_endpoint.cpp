#include "runtime/server/model_endpoint.hpp"

#include <fmt/format.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>

#include "runtime/serving/reply_content.hpp"

namespace spillway::control {
namespace {

/// Beyond it, the request itself may be what ends them.
constexpr int most_losses = 2;
constexpr int most_stale_replies = 20;
/// What nginx counts a request as whose caller has gone.
constexpr int status_gone = 499;
/// Beyond what its socket holds, a caller may be this far behind before its work is paused.
constexpr std::size_t most_unread_bytes = std::size_t{64} << 10;

duration steady_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

http_response response_for(const link_frame& frame, std::string body) {
  http_response response{frame.status, std::move(body)};
  if (frame.json_bytes != link_frame::all_json) {
    response.headers.emplace_back("Inference-Header-Content-Length",
                                  std::to_string(frame.json_bytes));
  }
  if (frame.form == request_form::raw || frame.json_bytes != link_frame::all_json) {
    response.type = "application/octet-stream";
  }
  if (frame.version > 0) {
    response.headers.emplace_back("Model-Version", std::to_string(frame.version));
  }
  return response;
}

}  // namespace

model_endpoint::model_endpoint(served_model model, numbering& numbers)
    : model_(std::move(model)),
      numbers_(numbers),
      admission_(model_.queue, model_.deadline, model_.at_once),
      figures_(model_) {}

std::optional<std::string> model_endpoint::why_not_ready() const {
  return is_closed_ ? "the run is ending" : not_ready_;
}

void model_endpoint::observe(const json& report) {
  // A new generation takes a moment to show even the instances that it has inherited.
  constexpr int reports_to_be_sure = 2;
  const auto late = std::ranges::find_if(model_.stages, [&](const std::string& stage) {
    return !report.at("stages").at(stage).value("ready", false);
  });
  if (late == model_.stages.end()) {
    not_ready_.reset();
    has_been_ready_ = true;
    reports_not_ready_ = 0;
  } else if (!has_been_ready_) {
    not_ready_ = fmt::format(
        R"(stage "{}" is starting, or waits for a first version of what it follows)", *late);
  } else if (++reports_not_ready_ >= reports_to_be_sure) {
    not_ready_ = fmt::format(R"(stage "{}" is starting again, and is still loading)", *late);
  }
}

std::optional<http_response> model_endpoint::refusal_at(duration now) {
  if (is_closed_ || !has_been_ready_) {
    return http_response::error(503, *why_not_ready());
  }
  if (const std::size_t streams = requests_.size() - admission_.under_way();
      streams >= model_.at_once && figures_.are_gaps_at_limit()) {
    return http_response::error(
        503, fmt::format("with {} replies under way, one more would miss the deadline of {:g} ms "
                         "between tokens",
                         streams, 1000 * to_seconds(*model_.gap_deadline)));
  }
  const admission::verdict verdict =
      requests_.size() >= model_.queue ? admission::verdict::queue_is_full : admission_.enter(now);
  if (verdict == admission::verdict::admit) {
    return std::nullopt;
  }
  if (not_ready_) {
    return http_response::error(503, *not_ready_);
  }
  if (verdict == admission::verdict::queue_is_full) {
    return http_response::error(429, fmt::format("the model's queue of {} is full", model_.queue));
  }
  return http_response::error(
      503, fmt::format("with {} requests ahead of it, this one would miss the deadline of {:g} ms",
                       admission_.under_way(), 1000 * to_seconds(*model_.deadline)));
}

void model_endpoint::take(http_exchange& exchange, link_frame form) {
  const duration now = steady_now();
  if (std::optional<http_response> refusal = refusal_at(now)) {
    figures_.count(refusal->status);
    exchange.respond(*std::move(refusal));
    return;
  }
  form.number = ++numbers_.last;
  form.body_bytes = exchange.body.size();
  form.received_ns = now.count();
  const bool is_held = not_ready_ || link_.get() < 0;
  const auto entry = requests_.emplace_hint(
      requests_.end(), form.number,
      request{&exchange, form, is_held ? std::nullopt : std::optional(admission_.under_way()),
              version_});
  if (is_in_pieces(form.form)) {
    entry->second.pieces = std::make_unique<reply_stream>(model_.name, form.form);
  }
  wait_for_node(entry);
}

void model_endpoint::wait_for_node(request_table::iterator entry) {
  unsent_.insert(unsent_.end(), entry->first);
  set_due(entry, duration(entry->second.frame.received_ns) + model_.timeout);
  entry->second.exchange->on_gone = [this, entry] { remove(entry, status_gone); };
}

void model_endpoint::set_due(request_table::iterator entry, duration due) {
  time_outs_.erase({std::exchange(entry->second.due, due), entry->first});
  if (due != never) {
    time_outs_.emplace_hint(time_outs_.end(), due, entry->first);
  }
}

http_exchange& model_endpoint::remove(request_table::iterator entry, int status) {
  set_due(entry, never);
  const request leaver = std::move(entry->second);
  requests_.erase(entry);
  unsent_.erase(leaver.frame.number);
  if (leaver.is_with_node && (status != 200 || leaver.is_behind)) {
    numbers_.news[leaver.frame.number] =
        status != 200 ? caller_state::has_gone : caller_state::waits;
  }
  const duration now = steady_now();
  const duration entered(leaver.frame.received_ns);
  // Callers that give up on a slow model are all that shows it to be slow.
  const bool tells_load = status == 200 || now - entered > model_.deadline.value_or(never);
  if (!leaver.last_piece_at) {
    admission_.leave(entered, tells_load ? leaver.depth : std::nullopt, now);
  }
  figures_.count(status);
  if (status == 200) {
    figures_.add_reply(now - entered);
  }
  return *leaver.exchange;
}

void model_endpoint::answer(request_table::iterator entry, http_response response) {
  response = entry->second.exchange->if_it_fits(std::move(response));
  http_exchange& exchange = remove(entry, response.status);
  exchange.respond(std::move(response));
}

void model_endpoint::fail(request_table::iterator entry, int status, std::string_view cause) {
  if (entry->second.has_begun_stream) {
    const std::string event = entry->second.pieces->error_event(status, cause);
    remove(entry, status).end_stream(event);
  } else {
    answer(entry, http_response::error(status, cause));
  }
}

void model_endpoint::hear(const link_frame& frame, std::string body) {
  const auto entry = requests_.find(frame.number);
  if (entry == requests_.end() || !entry->second.is_with_node) {
    return;
  }
  if (!entry->second.pieces) {
    if (!is_stale(entry, frame.version)) {
      answer(entry, response_for(frame, std::move(body)));
    }
    return;
  }
  try {
    entry->second.pieces->add({frame, std::move(body)});
    pass_on_pieces(entry);
  } catch (const unanswerable& error) {
    fail(entry, error.status, error.what());
  }
}

// New weights reach the nodes at different times.
bool model_endpoint::is_stale(request_table::iterator entry, std::uint64_t version) {
  request& asked = entry->second;
  if (version == 0 || version >= asked.least_version) {
    version_ = std::max(version_, version);
    return false;
  }
  if (++asked.stale_replies > most_stale_replies) {
    fail(entry, 503, "the latest weights have not reached every node yet");
    return true;
  }
  asked.is_with_node = false;
  // More pieces may be on their way, so it is run again under another number.
  if (asked.pieces) {
    set_due(entry, never);
    asked.pieces = std::make_unique<reply_stream>(model_.name, asked.frame.form);
    numbers_.news[entry->first] = caller_state::has_gone;
    auto renumbered = requests_.extract(entry);
    renumbered.key() = renumbered.mapped().frame.number = ++numbers_.last;
    entry = requests_.insert(std::move(renumbered)).position;
  }
  wait_for_node(entry);
  return true;
}

void model_endpoint::pass_on_pieces(request_table::iterator entry) {
  request& asked = entry->second;
  while (const std::optional<framed_reply> piece = asked.pieces->take()) {
    if (!asked.last_piece_at && is_stale(entry, piece->frame.version)) {
      return;
    }
    time_piece(asked);
    write(entry, asked.pieces->write(*piece));
  }
  if (!asked.pieces->is_complete()) {
    set_due(entry, asked.is_behind ? never : steady_now() + model_.timeout);
    return;
  }
  std::string last = asked.pieces->end();
  if (asked.pieces->is_sent_whole()) {
    answer(entry,
           response_for({.version = asked.pieces->version(), .status = 200}, std::move(last)));
  } else {
    write(entry, "");
    remove(entry, 200).end_stream(last);
  }
}

void model_endpoint::time_piece(request& asked) {
  const duration now = steady_now();
  const duration entered(asked.frame.received_ns);
  if (const std::optional<duration> before = std::exchange(asked.last_piece_at, now); !before) {
    admission_.leave(entered, asked.depth, now);
    figures_.add_first_piece(now - entered);
  } else if (!asked.is_behind) {
    figures_.add_gap(now - *before);
  }
}

void model_endpoint::write(request_table::iterator entry, std::string events) {
  request& asked = entry->second;
  if (asked.pieces->is_sent_whole()) {
    return;
  }
  if (!std::exchange(asked.has_begun_stream, true)) {
    http_response head =
        response_for({.version = asked.pieces->version(), .status = 200}, std::move(events));
    head.type = "text/event-stream";
    head.headers.emplace_back("Cache-Control", "no-cache");
    asked.exchange->on_caught_up = [this, entry] { set_behind(entry, false); };
    asked.exchange->begin_stream(std::move(head));
  } else if (!asked.exchange->write(events)) {
    throw unanswerable(503, "the server has no room for what has not been read of this reply");
  }
  if (asked.exchange->unread_bytes() > most_unread_bytes) {
    set_behind(entry, true);
  }
}

// Meanwhile it is the connection that can time out, and not the model.
void model_endpoint::set_behind(request_table::iterator entry, bool is_behind) {
  if (std::exchange(entry->second.is_behind, is_behind) != is_behind) {
    numbers_.news[entry->first] = is_behind ? caller_state::is_behind : caller_state::waits;
    entry->second.last_piece_at = steady_now();
    set_due(entry, is_behind ? never : steady_now() + model_.timeout);
  }
}

void model_endpoint::link_to_node(descriptor socket) {
  receive();
  lose_link();
  link_ = std::move(socket);
}

void model_endpoint::lose_link(bool may_blame_requests) {
  link_.close();
  replies_ = {};
  outgoing_.clear();
  written_ = 0;
  for (auto next = requests_.begin(); next != requests_.end();) {
    const auto entry = next++;
    request& asked = entry->second;
    asked.depth.reset();
    unsent_.insert(entry->first);
    if (asked.pieces && !model_.commits_replies) {
      asked.pieces->restart();
    }
    set_behind(entry, false);  // The next generation has not heard of that.
    if (std::exchange(asked.is_with_node, false) && may_blame_requests &&
        ++asked.losses > most_losses) {
      fail(entry, 500,
           fmt::format("the nodes failed {} times while they had this request", asked.losses));
    }
  }
}

void model_endpoint::watch(std::vector<pollfd>& descriptors) const {
  const bool has_more = !outgoing_.empty() || !unsent_.empty();
  descriptors.push_back(
      {.fd = link_.get(), .events = static_cast<short>(POLLIN | (has_more ? POLLOUT : 0))});
}

std::chrono::steady_clock::time_point model_endpoint::due_at() const {
  return std::chrono::steady_clock::time_point(time_outs_.empty() ? never
                                                                  : time_outs_.begin()->first);
}

void model_endpoint::receive(std::size_t most_reads) {
  const auto on_frame = [this](const link_frame& frame, std::string body) {
    hear(frame, std::move(body));
  };
  for (auto read = frame_reader::outcome::some;
       link_.get() >= 0 && read == frame_reader::outcome::some && most_reads > 0; --most_reads) {
    if (read = replies_.read(link_.get(), on_frame); read == frame_reader::outcome::ended) {
      lose_link();
    }
  }
  while (due_at() <= std::chrono::steady_clock::now()) {
    fail(requests_.find(time_outs_.begin()->second), 504,
         fmt::format("the model has not answered within {:g} s", to_seconds(model_.timeout)));
  }
}

void model_endpoint::send() {
  constexpr std::size_t enough_bytes = std::size_t{256} << 10;
  if (link_.get() < 0) {
    return;
  }
  while (!unsent_.empty() && outgoing_.size() < enough_bytes) {
    request& next = requests_.at(unsent_.extract(unsent_.begin()).value());
    next.is_with_node = true;
    outgoing_.append(reinterpret_cast<const char*>(&next.frame), sizeof(next.frame))
        .append(next.exchange->body);
  }
  if (outgoing_.empty()) {
    return;
  }
  // If the node has gone, reading will show it.
  written_ += std::max<ssize_t>(
      ::send(link_.get(), &outgoing_[written_], outgoing_.size() - written_, MSG_NOSIGNAL), 0);
  if (written_ == outgoing_.size()) {
    outgoing_.clear();
    outgoing_.shrink_to_fit();
    written_ = 0;
  }
}

void model_endpoint::refuse_all(std::string_view cause) {
  is_closed_ = true;
  while (!requests_.empty()) {
    fail(requests_.begin(), 503, cause);
  }
}

json model_endpoint::figures() const {
  json figures = figures_.describe();
  figures.update(
      {{"ready", !why_not_ready()}, {"version", version_}, {"under_way", requests_.size()}});
  return figures;
}

}  // namespace spillway::control
