#include "runtime/workers/node_link.hpp"

#include <nlohmann/json.hpp>

#include "gpu/host/thread_tuning.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/workers/protocol.hpp"

namespace spillway::workers {
namespace {

thread_local node_line* own_line = nullptr;

/// A stage could catch an exception, and go on with no node or at the wrong point of a message.
template <class Talk>
auto or_exit(Talk talk) noexcept {
  try {
    return talk();
  } catch (const std::exception& error) {
    write_all(STDERR_FILENO, "cannot talk to the node: " + explain(error) + '\n');
  } catch (const channel_broken&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
  }
  _exit(1);
}

}  // namespace

descriptor node_link::next_channel() {
  return or_exit([&] {
    attachments beside;
    control_.receive(beside);
    return beside.take_file();
  });
}

void node_link::tell(const json& news, attachments&& beside) {
  const std::scoped_lock lock(sending_);
  or_exit([&] { control_.send(news, std::move(beside)); });
}

void node_link::tell_releases() {
  const std::scoped_lock lock(sending_);
  or_exit([&] {
    loans_.post_releases(control_);
    control_.flush();
  });
}

node_line::node_line(node_link& node, descriptor socket, call_handler handle)
    : node_(node), link_(std::move(socket)), handle_(std::move(handle)) {}

node_line& node_line::current() {
  if (own_line == nullptr) {
    throw std::logic_error("a context is for the instance's own calls, not for other threads");
  }
  return *own_line;
}

void node_line::serve() {
  own_line = this;
  const gpu::block_source_scope::block_source shared = [this](std::size_t bytes) {
    return borrow(bytes, true, false);
  };
  const gpu::block_source_scope large_tensors(&shared);
  note({{"is", "hello"}, {"process", getpid()}, {"thread", gettid()}});
  flush();
  for (attachments received;;) {
    next_answer(received);
  }
}

void node_line::note(const json& message, attachments&& beside) {
  post_emissions();
  or_exit([&] { link_.post(message, std::move(beside)); });
}

void node_line::note_emission(attachments&& emission) {
  emissions_.append(std::move(emission));
  ++emission_count_;
}

void node_line::post_emissions() {
  if (emission_count_ > 0) {
    const json message = {{"is", "emit"}, {"count", std::exchange(emission_count_, 0)}};
    or_exit([&] { link_.post(message, std::exchange(emissions_, {})); });
  }
}

void node_line::flush() {
  or_exit([&] { link_.flush(); });
}

// Takes the calls that come first.
json node_line::next_answer(attachments& received) {
  for (;;) {
    json message = or_exit([&] { return link_.receive(received); });
    if (message.at("is") == "answer") {
      return message;
    }
    const duration before = gpu::thread_cpu_time();
    attachments beside;
    json done;
    try {
      done = handle_(message, received, beside);
    } catch (...) {
      beside = {};
      done = {{"error", describe_current_exception()}};
    }
    done["is"] = "done";
    done["cpu_time"] = (gpu::thread_cpu_time() - before).count();
    post_emissions();
    node_.loans().post_releases(link_);
    note(done, std::move(beside));
    flush();
  }
}

json node_line::ask(const json& question, attachments& received, attachments&& beside) {
  post_emissions();
  node_.loans().post_releases(link_);
  note(question, std::move(beside));
  flush();
  json answer = next_answer(received);
  if (answer.contains("error")) {
    throw_described(answer.at("error"));
  }
  return answer;
}

json node_line::ask(const json& question) {
  attachments none;
  return ask(question, none);
}

std::shared_ptr<std::byte> node_line::borrow(std::size_t bytes, bool shared, bool counted) {
  attachments received;
  const json granted = ask(
      {{"is", "allocate"}, {"bytes", bytes}, {"shared", shared}, {"counted", counted}}, received);
  return node_.loans().accept_memory(granted, received);
}

}  // namespace spillway::workers
