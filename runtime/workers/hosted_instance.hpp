#pragma once

#include <map>
#include <optional>

#include "runtime/execution/counter_watch.hpp"
#include "runtime/workers/remote_context.hpp"

namespace spillway::workers {

/// A user's object in a worker, and its generators that are under way.
class hosted_instance {
 public:
  hosted_instance(worker_commons& commons, std::uint64_t number, const message::start& start)
      : commons_(commons), context_(commons, number, start) {}

  /// Returns its `done`, with what goes `beside` that.
  message::done call(const message::instance_call& request, attachments& received,
                     attachments& beside);
  /// Call once the device has done its part.
  void drop_ended_work();

 private:
  struct work {
    batch inputs;
    std::string timer;
    /// Last, so that it goes before what it refers to.
    generator rest;
  };

  /// One call, with what came with it and what will go back.
  struct exchange {
    const message::instance_call& request;
    attachments& received;
    attachments& beside;
    message::done done = {};
  };

  void run(const message::start& method, exchange& call);
  void run(const message::produce& method, exchange& call);
  void run(const message::step& method, exchange& call);
  void run(const message::on_timer& method, exchange& call);
  void run(const message::finish& method, exchange& call);
  void run(const message::resume& method, exchange& call);
  void run(const message::save& method, exchange& call);
  void run(const message::restore& method, exchange& call);
  void run(const message::answer& method, exchange& call);
  static void run(const message::abandon& /*method*/, exchange& /*call*/) {}
  detail::answer accept(const message::answer& given, exchange& call);
  work& enter_work(const message::instance_call& request);
  void step_each(const batch& inputs, message::done& done);

  worker_commons& commons_;
  remote_context context_;
  std::unique_ptr<detail::any_stage> stage_;
  std::map<std::uint64_t, work> works_;
  std::optional<std::uint64_t> ended_;
  counter_watch counters_;
};

}  // namespace spillway::workers
