#include "runtime/workers/remote_context.hpp"

#include <nlohmann/json.hpp>

#include "runtime/data/device_tensor.hpp"
#include "runtime/data/lineage.hpp"
#include "runtime/execution/completion_state.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/memory/tenant.hpp"

namespace spillway::workers {
namespace {
using detail::task_access;
using detail::tensor_access;

/// A `parallel_for` inside another runs on the thread that calls it.
thread_local int loop_depth = 0;

void tell_ending(node_link& node, const actor_notice& ending, const batch& parents) {
  json news = {{"is", "complete"}, {"step", ending.deferral}, {"outputs", json::array()}};
  attachments beside;
  try {
    for (const auto& [name, output] : ending.outputs) {
      borrower::describe(output, beside, parents);
      news["outputs"].push_back(name);
    }
  } catch (const std::exception& error) {
    news["failure"] = explain(error);
  }
  if (ending.failure) {
    news["failure"] = *ending.failure;
  }
  node.tell(news, std::move(beside));
}

}  // namespace

void remote_loop::run(std::size_t first, std::size_t end) {
  ++loop_depth;
  try {
    for (std::size_t iteration = first; iteration < end; ++iteration) {
      body(iteration);
    }
  } catch (...) {
    --loop_depth;
    if (!failed.exchange(true)) {
      failure = std::current_exception();
    }
    throw;
  }
  --loop_depth;
}

remote_context::remote_context(worker_commons& commons, const json& start)
    : commons_(commons),
      instance_(start.at("instance")),
      key_(std::make_unique<const json>(start.at("key"))),
      replica_(start.at("replica")),
      node_(start.at("node")) {}

remote_context::~remote_context() = default;

void remote_context::begin_call(const json& call, const batch& inputs) {
  is_restoring_ = call.value("restoring", false);
  width_ = call.at("width");
  origin_ = duration(call.at("origin").get<duration::rep>());
  inputs_ = &inputs;
  parent_ = nullptr;
  emitted_bytes_ = 0;
}

void remote_context::emit(std::string_view output_name, task output) {
  if (parent_ != nullptr) {
    if (task_access::lineage_of(output) != task_access::lineage_of(*parent_)) {
      task_access::inherit_fields(output, *parent_);
      task_access::set_lineage(output, task_access::lineage_of(*parent_));
    }
    emitted_bytes_ += task_access::weight_bytes(output);
  }
  attachments beside;
  beside.add_text(output_name);
  borrower::describe(output, beside, *inputs_);
  node_line::current().note_emission(std::move(beside));
}

completion remote_context::defer() {
  const std::uint64_t step = node_line::current().ask({{"is", "defer"}}).at("step");
  return detail::completion_state::make(
      {.deferral = step},
      [&node = commons_.node, parents = task_access::ancestry_of(*inputs_)](actor_notice ending) {
        tell_ending(node, std::exchange(ending, {}), parents);
        node.tell_releases();
      });
}

std::function<void()> remote_context::waker() {
  if (!has_waker_) {
    node_line::current().ask({{"is", "waker"}, {"instance", instance_}});
    has_waker_ = true;
  }
  return [&node = commons_.node, instance = instance_] {
    node.tell({{"is", "wake"}, {"instance", instance}});
  };
}

void remote_context::set_timer(duration delay, std::string_view name) {
  node_line::current().note({{"is", "set_timer"}, {"delay", delay.count()}, {"name", name}});
}

void remote_context::cancel_timer(std::string_view name) {
  node_line::current().note({{"is", "cancel_timer"}, {"name", name}});
}

void remote_context::retire() { node_line::current().note({{"is", "retire"}}); }

task remote_context::latest(std::string_view leader) const {
  std::unique_lock lock(commons_.mutex);
  versioned_task known = commons_.leaders[std::string(leader)];
  lock.unlock();
  attachments received;
  const json answer = node_line::current().ask(
      {{"is", "latest"}, {"leader", leader}, {"known", known.version}}, received);
  if (answer.at("version") != known.version) {
    known = {answer.at("version"), commons_.node.loans().accept_task(received)};
    lock.lock();
    commons_.leaders.find(leader)->second = known;
  }
  return known.value;
}

std::uint64_t remote_context::version(std::string_view leader) const {
  return node_line::current().ask({{"is", "version"}, {"leader", leader}}).at("version");
}

void remote_context::parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) {
  remote_loop loop{body};
  if (count < 2 || loop_depth > 0 || on_gpu()) {
    loop.run(0, count);
    return;
  }
  try {
    node_line::current().ask({{"is", "parallel_for"},
                              {"count", count},
                              {"loop", reinterpret_cast<std::uintptr_t>(&loop)}});
  } catch (const std::exception&) {
    std::rethrow_exception(loop.failed ? loop.failure : std::current_exception());
  }
}

void* remote_context::stream() const { return gpu::current_stream()->handle(); }
int remote_context::sm_count() const { return gpu::current_stream()->sm_count(); }
void remote_context::pace() { gpu::current_stream()->pace(); }

std::vector<held_gpu> remote_context::gpus() const {
  if (!on_gpu()) {
    return {};
  }
  return {{tenant::current()->device()->description().ordinal, stream()}};
}

tensor remote_context::allocate(dtype type, const std::vector<std::int64_t>& shape) {
  const std::size_t bytes = detail::lay_out(type, shape).size * detail::element_bytes(type);
  const std::shared_ptr<std::byte> grant =
      node_line::current().borrow(bytes, !on_gpu() && bytes >= gpu::mapped_from, true);
  if (grant) {
    return tensor_access::unpack(type, shape, {grant, bytes});
  }
  const gpu::block_source_scope private_memory(nullptr);
  return borrower::charge_to(
      grant, on_gpu() ? detail::allocate_for(*tenant::current(), type, shape)
                      : tensor_access::unpack(type, shape, gpu::allocate_host(bytes)));
}

tensor remote_context::to_device(const tensor& source) {
  if (source.is_contiguous() && source.on_gpu() == on_gpu()) {
    return source;
  }
  if (on_gpu()) {
    const auto grant = node_line::current().borrow(source.size_bytes(), false, true);
    return borrower::charge_to(grant, detail::place_for(*tenant::current(), source));
  }
  tensor copy = allocate(source.type(), {source.shape().begin(), source.shape().end()});
  detail::pack_on_host(tensor_access::body_of(source), copy.mutable_bytes().data());
  return copy;
}

tensor remote_context::collective(const json& question, const tensor& values) {
  attachments beside;
  borrower::describe(values, beside);
  attachments received;
  node_line::current().ask(question, received, std::move(beside));
  const tensor result = commons_.node.loans().accept(received);
  return values.on_gpu() ? to_device(result) : result;
}

void remote_context::all_reduce(tensor& values) {
  values = collective({{"is", "all_reduce"}}, values);
}

tensor remote_context::all_gather(const tensor& part) {
  return collective({{"is", "all_gather"}}, part);
}

void remote_context::broadcast(tensor& values, int root) {
  values = collective({{"is", "broadcast"}, {"root", root}}, values);
}

duration remote_context::elapsed() const {
  return std::chrono::steady_clock::now().time_since_epoch() - origin_.load();
}

std::filesystem::path remote_context::output_path(const std::filesystem::path& relative) const {
  const json answer =
      node_line::current().ask({{"is", "output_path"}, {"path", relative.string()}});
  return answer.at("path").get<std::string>();
}

void remote_context::log(std::string_view line) {
  node_line::current().note({{"is", "log"}, {"line", line}});
  node_line::current().flush();
}

}  // namespace spillway::workers
