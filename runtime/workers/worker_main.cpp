#include "runtime/workers/worker_main.hpp"

#include <cstdio>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "gpu/host/thread_tuning.hpp"
#include "runtime/execution/generator_access.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/memory/node_memory.hpp"
#include "runtime/memory/tenant.hpp"
#include "runtime/workers/protocol.hpp"
#include "runtime/workers/remote_context.hpp"

namespace spillway::workers {
namespace {
using detail::generator_access;

const batch empty_batch;

/// A user's object, and its generators that are under way.
class hosted_instance {
 public:
  hosted_instance(worker_commons& commons, const json& start)
      : commons_(commons), context_(commons, start) {}

  json call(json& request, attachments& received, attachments& beside) {
    for (const json& number : request.value("abandoned", json::array())) {
      works_.erase(number.get<std::uint64_t>());
    }
    context_.begin_call(request, empty_batch);
    const std::string kind = request.at("is");
    if (kind == "start") {
      stage_ = commons_.stage.make();
      stage_->start(context_);
    } else if (kind == "save") {
      borrower::describe(stage_->save(context_), beside, empty_batch);
    } else if (kind == "restore") {
      stage_->restore(commons_.node.loans().accept_task(received), context_);
    } else {
      return advance(request, received);
    }
    return {};
  }

  /// Call once the device has done its part.
  void drop_ended_work() {
    if (ended_) {
      works_.erase(*std::exchange(ended_, {}));
    }
  }

 private:
  struct work {
    batch inputs;
    std::string timer;
    /// Last, so that it goes before what it refers to.
    generator rest;
  };

  json advance(json& request, attachments& received) {
    ended_ = request.at("work");
    work& own = works_[*ended_];
    context_.begin_call(request, own.inputs);
    json done = request.at("is") == "resume" ? resume(own) : begin(own, request, received);
    if (generator_access::coroutine_of(own.rest)) {
      done["pending"] = true;
      ended_.reset();
    }
    return done;
  }

  json begin(work& own, json& request, attachments& received) {
    const std::string kind = request.at("is");
    if (kind == "step") {
      for (std::size_t left = request.at("inputs"); left > 0; --left) {
        own.inputs.push_back(commons_.node.loans().accept_task(received));
      }
      if (request.contains("each")) {
        return step_each(own.inputs);
      }
      own.rest = stage_->step(own.inputs, context_);
    } else if (kind == "on_timer") {
      own.timer = request.at("name");
      own.rest = stage_->on_timer(own.timer, context_);
    } else {
      own.rest = kind == "produce" ? stage_->produce(context_) : stage_->finish(context_);
    }
    return {};
  }

  json step_each(const batch& inputs) {
    constexpr std::size_t most_bytes = std::size_t{1} << 20;
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    json done;
    std::size_t completed = 0;
    try {
      do {
        context_.give_outputs_to(&inputs[completed]);
        stage_->step({inputs[completed]}, context_);
      } while (++completed < inputs.size() && context_.emitted_bytes() < most_bytes &&
               std::chrono::steady_clock::now() < until);
    } catch (...) {
      done["failure"] = describe_current_exception();
    }
    done["completed"] = completed;
    return done;
  }

  json resume(work& own) {
    const auto coroutine = generator_access::coroutine_of(own.rest);
    coroutine.resume();
    generator::promise_type& promise = coroutine.promise();
    if (promise.failure) {
      std::rethrow_exception(promise.failure);
    }
    if (coroutine.done()) {
      own.rest = {};
    } else if (task* const output = std::get_if<task>(&promise.yielded)) {
      context_.emit(std::move(*output));
    } else if (const wait_until* const pause = std::get_if<wait_until>(&promise.yielded)) {
      return {{"until", pause->time.count()}};
    }
    return {};
  }

  worker_commons& commons_;
  remote_context context_;
  std::unique_ptr<detail::any_stage> stage_;
  std::map<std::uint64_t, work> works_;
  std::optional<std::uint64_t> ended_;
};

/// A worker process's own side. It is never destroyed.
class worker_process {
 public:
  worker_process(const plan& planned, int rank, stage_id stage, device_id device,
                 descriptor control)
      : plan_(planned),
        rank_(rank),
        stage_(stage),
        node_(std::move(control)),
        commons_{planned.stages[stage], node_,
                 device == host_device_id ? nullptr : &planned.cluster.gpu(rank, device)} {}

  [[noreturn]] void serve() {
    gpu::name_thread(commons_.stage.name);
    for (;;) {
      const auto socket = std::make_shared<descriptor>(node_.next_channel());
      try {
        std::thread([this, socket] { serve_line(std::move(*socket)); }).detach();
      } catch (const std::system_error& error) {
        channel(std::move(*socket))
            .send({{"is", "hello"}, {"error", "could not start a thread: " + explain(error)}});
      }
    }
  }

 private:
  void serve_line(descriptor socket) {
    std::shared_ptr<tenant> on_gpu;
    node_line(node_, std::move(socket),
              [&](json& call, attachments& received, attachments& beside) {
                return take_call(call, received, beside, on_gpu);
              })
        .serve();
  }

  gpu::open_device& device() {
    const std::scoped_lock lock(opening_);
    if (!device_) {
      device_ = gpu::open(commons_.gpu != nullptr ? *commons_.gpu : gpu::device());
    }
    return *device_;
  }

  /// Null if the node's thread is not in a lane, or this call is inside another.
  gpu::stream* stream_for(const json& call) {
    if (!call.contains("stream")) {
      return nullptr;
    }
    const json& terms = call.at("stream");
    return &device().stream_on(terms.at(0), terms.at(1),
                               terms.at(2) ? gpu::urgency::background : gpu::urgency::foreground);
  }

  json take_call(json& call, attachments& received, attachments& beside,
                 std::shared_ptr<tenant>& on_gpu) {
    const auto leave = [](gpu::stream* entered) { entered->leave(); };
    const std::unique_ptr<gpu::stream, decltype(leave)> stream(stream_for(call), leave);
    if (stream) {
      stream->enter();
    }
    // The node counts the memory. This tenant only makes tensors on the GPU, as its own would.
    if (stream && commons_.gpu != nullptr && !on_gpu) {
      on_gpu = std::make_shared<node_memory>(plan_, rank_)->admit(stage_, device_);
      on_gpu->enter();
      tenant::current() = on_gpu.get();
    }
    std::shared_ptr<hosted_instance> instance;
    json done;
    std::exception_ptr failure;
    try {
      done = dispatch(call, received, beside, instance);
    } catch (...) {
      failure = std::current_exception();
    }
    // Also after a failure, whose cause may be an error of the device that only this will name.
    if (stream) {
      stream->finish();
    }
    if (stream && on_gpu) {
      on_gpu->end_step();
    }
    if (instance) {
      instance->drop_ended_work();
    }
    if (failure) {
      std::rethrow_exception(failure);
    }
    return done;
  }

  json dispatch(json& call, attachments& received, attachments& beside,
                std::shared_ptr<hosted_instance>& instance) {
    if (call.at("is") == "iterate") {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the node gives back what it was given.
      reinterpret_cast<remote_loop*>(call.at("loop").get<std::uintptr_t>())
          ->run(call.at("first"), call.at("end"));
      return {};
    }
    const std::uint64_t number = call.at("instance");
    std::unique_lock lock(commons_.mutex);
    if (call.at("is") == "destroy") {
      auto removed = instances_.extract(number);
      lock.unlock();
      const gpu::block_source_scope private_memory(nullptr);
      removed = {};
      std::fflush(nullptr);
      return {};
    }
    if (call.at("is") == "start") {
      instances_[number] = std::make_shared<hosted_instance>(commons_, call);
    }
    instance = instances_.at(number);
    lock.unlock();
    return instance->call(call, received, beside);
  }

  const plan& plan_;
  int rank_;
  stage_id stage_;
  node_link node_;
  worker_commons commons_;
  std::mutex opening_;
  std::shared_ptr<gpu::open_device> device_;
  /// Under the commons' mutex.
  std::map<std::uint64_t, std::shared_ptr<hosted_instance>> instances_;
};

}  // namespace

void worker_main(const plan& planned, int rank, stage_id stage, device_id device,
                 descriptor control) {
  // If the kernel must kill for memory, a worker is the cheapest to lose.
  std::ofstream("/proc/self/oom_score_adj") << 500;
  // A crash would lose what is buffered.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  std::cout << std::unitbuf;
  std::clog << std::unitbuf;
  if (const auto& prepare = planned.stages[stage].prepare_worker) {
    prepare();
  }
  worker_process(planned, rank, stage, device, std::move(control)).serve();
}

}  // namespace spillway::workers
