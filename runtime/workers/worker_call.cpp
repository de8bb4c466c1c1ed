#include "runtime/workers/worker_call.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "runtime/host/limits.hpp"
#include "runtime/memory/tenant.hpp"
#include "runtime/workers/protocol.hpp"

namespace spillway::workers {
namespace {
using namespace std::chrono_literals;

/// Each part of a loop costs a round trip, and too few leave cores idle at its end.
constexpr std::size_t loop_parts_per_core = 16;

const batch no_inputs;

template <class Action>
class at_exit {
 public:
  explicit at_exit(Action action) : action_(std::move(action)) {}
  at_exit(const at_exit&) = delete;
  at_exit& operator=(const at_exit&) = delete;
  ~at_exit() { action_(); }

 private:
  Action action_;
};

}  // namespace

worker_call::worker_call(worker& callee, const terms& own) : worker_(callee), terms_(own) {
  terms_.inputs = own.inputs != nullptr ? own.inputs : &no_inputs;
  own_visit_ = {terms_.name, terms_.inputs};
}

worker_call::worker_call(const worker_call& leader, clock::time_point deadline)
    : worker_(leader.worker_), terms_(leader.terms_), visit_(leader.visit_), deadline_(deadline) {}

json worker_call::make(json request, attachments&& beside) {
  std::unique_lock alone(worker_.gate(), std::defer_lock);
  std::shared_lock together(worker_.gate(), std::defer_lock);
  terms_.is_alone ? alone.lock() : together.lock();
  if (worker_.has_ended()) {
    throw worker_.await_end(false);
  }
  worker_.enter(own_visit_);
  const at_exit leave([this] { worker_.leave(own_visit_); });
  if (const context* const ctx = terms_.ctx) {
    request["width"] = ctx->width();
    request["origin"] = (clock::now().time_since_epoch() - ctx->elapsed()).count();
  }
  json done = converse(request, std::move(beside), true);
  raise_error(done);
  for (auto& [name, output] : outputs_) {
    terms_.ctx->emit(name, std::move(output));
  }
  return done;
}

json worker_call::converse(json& request, attachments&& beside, bool engages_twin) {
  lane_twin* const lane = engages_twin ? lane_twin::current() : nullptr;
  duration cpu_time{};
  const at_exit dismiss([&] { lane != nullptr ? lane->dismiss(cpu_time) : void(); });
  bool has_begun = false;
  try {
    worker::line& own = worker_.own_line();
    if (lane != nullptr) {
      lane->engage(own.twin);
      request["stream"] = {lane->stint.first, lane->stint.count, lane->stint.background};
    }
    if (terms_.timeout && visit_ == &own_visit_) {
      deadline_ = clock::now() + *terms_.timeout;
    }
    own.link.send(request, std::move(beside), patience());
    has_begun = true;
    json done = serve_until_done(own.link);
    cpu_time = duration(done.at("cpu_time").get<duration::rep>());
    if (!done.contains("error") || done["error"].at("kind") != "sticky") {
      return done;
    }
    worker_.kill("lost its GPU: " + done["error"].at("cause").get<std::string>());
  } catch (const channel_broken& broken) {
    has_begun = has_begun || broken.timed_out;
    if (broken.timed_out) {
      worker_.kill(fmt::format("was killed, because the step passed its `timeout` of {:g} s",
                               to_seconds(*terms_.timeout)),
                   visit_);
    } else {
      worker_.kill();
    }
  } catch (const std::exception& error) {
    has_begun = true;
    // The two are no longer at the same point of the conversation.
    worker_.kill("could not be served: " + explain(error), visit_);
  }
  throw worker_.await_end(has_begun);
}

json worker_call::serve_until_done(channel& link) {
  for (;;) {
    json message = link.receive(received_, patience());
    if (message.at("is") == "done") {
      return message;
    }
    if (take_note(message)) {
      continue;
    }
    const clock::time_point asked_at = clock::now();
    attachments beside;
    json reply;
    try {
      reply = answer(message, beside);
    } catch (const std::exception&) {
      beside = {};
      reply = {{"error", describe_current_exception()}};
      answered_error_ = std::current_exception();
      answered_cause_ = reply["error"].at("cause");
    }
    // A wait for memory or for other replicas is not the step's own time.
    if (terms_.timeout && message.at("is") != "parallel_for") {
      deadline_ += clock::now() - asked_at;
    }
    reply["is"] = "answer";
    link.send(reply, std::move(beside), patience());
  }
}

bool worker_call::take_note(json& note) {
  const auto& kind = note.at("is").get_ref<const std::string&>();
  const auto text = [&](const char* key) { return note.at(key).get<std::string>(); };
  if (kind == "release") {
    worker_.loans().release(note.at("count"), received_);
    return true;
  }
  try {
    if (kind == "emit") {
      for (std::size_t left = note.at("count"); left > 0; --left) {
        std::string name(received_.take_text());
        task output = worker_.loans().take(received_, *terms_.inputs, true);
        if (!terms_.is_repeat) {
          outputs_.emplace_back(std::move(name), std::move(output));
        }
      }
    } else if (kind == "set_timer") {
      terms_.ctx->set_timer(duration(note.at("delay").get<duration::rep>()), text("name"));
    } else if (kind == "cancel_timer") {
      terms_.ctx->cancel_timer(text("name"));
    } else if (kind == "retire") {
      terms_.ctx->retire();
    } else if (kind == "log") {
      terms_.ctx->log(text("line"));
    } else {
      return false;
    }
  } catch (const std::exception&) {
    note_error_ = note_error_ ? note_error_ : std::current_exception();
  }
  return true;
}

json worker_call::answer(json& question, attachments& beside) {
  const auto& kind = question.at("is").get_ref<const std::string&>();
  if (kind == "allocate") {
    return worker_.loans().grant(question.at("bytes"), question.at("shared"),
                                 question.at("counted") ? tenant::current() : nullptr, beside);
  }
  context& ctx = *terms_.ctx;
  json reply;
  if (kind == "latest" || kind == "version") {
    const std::string leader = question.at("leader");
    reply["version"] = ctx.version(leader);
    if (kind == "latest" && reply["version"] != question.at("known")) {
      worker_.loans().lend(ctx.latest(leader), beside);
    }
  } else if (kind == "defer") {
    reply["step"] = worker_.keep_deferred(ctx.defer(), *terms_.inputs);
  } else if (kind == "waker") {
    worker_.keep_waker(question.at("instance"), ctx.waker());
  } else if (kind == "output_path") {
    reply["path"] = ctx.output_path(question.at("path").get<std::string>()).string();
  } else if (kind == "parallel_for") {
    run_loop(question);
  } else {
    answer_collective(question, beside);
  }
  return reply;
}

void worker_call::answer_collective(const json& question, attachments& beside) {
  tensor values = worker_.loans().take(received_, false);
  if (question.at("is") == "all_reduce") {
    terms_.ctx->all_reduce(values);
  } else if (question.at("is") == "broadcast") {
    terms_.ctx->broadcast(values, question.at("root"));
  } else {
    values = terms_.ctx->all_gather(values);
  }
  worker_.loans().lend(values, beside);
}

// Each lane that helps has a twin of its own take its part.
void worker_call::run_loop(const json& question) {
  const std::size_t count = question.at("count");
  const std::size_t parts =
      std::min<std::size_t>(count, loop_parts_per_core * std::max(terms_.ctx->width(), 2));
  const std::thread::id own_thread = std::this_thread::get_id();
  const clock::time_point helpers_deadline =
      terms_.timeout ? clock::now() + time_left() : clock::time_point::max();
  terms_.ctx->parallel_for(parts, [&](std::size_t part) {
    const bool is_helper = std::this_thread::get_id() != own_thread;
    const auto start_of = [&](std::size_t number) {
      return count / parts * number + std::min(number, count % parts);
    };
    json request = {{"is", "iterate"},
                    {"loop", question.at("loop")},
                    {"first", start_of(part)},
                    {"end", start_of(part + 1)}};
    worker_call call(*this, is_helper ? helpers_deadline : deadline_);
    call.raise_error(call.converse(request, {}, is_helper));
  });
}

channel::patience worker_call::patience() const {
  return terms_.timeout ? [this] { return time_left(); } : channel::patience();
}

duration worker_call::time_left() const {
  const duration left = deadline_ - clock::now();
  const lane_twin* const lane = lane_twin::current();
  if (left > 0ns || lane == nullptr || !lane->stint.background) {
    return left;
  }
  const duration with_parking = left + lane->time_parked();
  return with_parking > 0ns ? std::max<duration>(with_parking, 1ms) : with_parking;
}

void worker_call::raise_error(const json& done) {
  if (!note_error_ && !done.contains("error")) {
    return;
  }
  worker_.flush_output();
  if (note_error_) {
    std::rethrow_exception(note_error_);
  }
  // The node's own exceptions come back with their exact types.
  if (answered_error_ && done.at("error").at("cause") == answered_cause_) {
    std::rethrow_exception(answered_error_);
  }
  throw_described(done.at("error"));
}

}  // namespace spillway::workers
