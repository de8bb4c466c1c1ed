#include "runtime/workers/remote_context.hpp"

#include "runtime/data/device_tensor.hpp"
#include "runtime/data/lineage.hpp"
#include "runtime/execution/completion_state.hpp"
#include "runtime/execution/parallel_loop.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/memory/memory_account.hpp"

namespace spillway::workers {
namespace {
using detail::task_access;
using detail::tensor_access;

/// A `parallel_for` inside another runs on the thread that calls it.
thread_local bool is_in_loop = false;

/// Each thread starts the next, so that a loop which has few cores, or ends soon, gets few threads.
void run_on_threads(parallel_loop& loop, int threads, memory_account* payer) {
  std::jthread next;
  if (threads > 1 && loop.unclaimed() > 1) {
    try {
      next = std::jthread(run_on_threads, std::ref(loop), threads - 1, payer);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer will do.
    }
  }
  memory_account::current() = payer;
  is_in_loop = true;
  loop.run_unclaimed();
  is_in_loop = false;
}

void tell_ending(node_link& node, const actor_notice& ending, const batch& parents) {
  message::complete news{.step = ending.deferral, .blames_input = ending.blames_input};
  lineage_index index;
  attachments beside;
  if (ending.what == actor_notice::kind::question) {
    const auto& [stage, asked] = ending.outputs.front();
    borrower::describe(asked, beside, {}, index);
    node.tell(message::ask{ending.deferral, stage, ending.question_number}, std::move(beside));
    return;
  }
  try {
    for (const auto& [name, output] : ending.outputs) {
      borrower::describe(output, beside, parents, index);
      news.outputs.emplace_back(name);
    }
  } catch (const std::exception& error) {
    news.failure = explain(error);
  }
  news.goes_on = ending.what == actor_notice::kind::outputs && !news.failure;
  if (ending.failure) {
    news.failure = *ending.failure;
  }
  node.tell(news, std::move(beside));
}

}  // namespace

remote_context::remote_context(worker_commons& commons, std::uint64_t instance,
                               const message::start& start)
    : commons_(commons),
      instance_(instance),
      key_(start.key),
      replica_(start.replica),
      node_(start.node) {}

void remote_context::begin_call(const message::instance_call& call, const batch& inputs) {
  is_restoring_ = call.is_restoring;
  terms_ = call.terms;
  origin_ = call.terms.origin;
  inputs_ = &inputs;
  parents_.reset();
  parent_ = nullptr;
  emitted_bytes_ = 0;
  held_.reset();
  has_deferred_ = false;
}

void remote_context::release_outputs() {
  for (auto& [name, output] : std::exchange(held_, {}).value_or(decltype(held_)::value_type())) {
    emit(name, std::move(output));
  }
}

bool remote_context::complete_after_work() {
  if (!held_ || has_deferred_) {
    return false;
  }
  const completion rest = defer();
  for (auto& [name, output] : *held_) {
    rest.emit(name, std::move(output));
  }
  held_.reset();
  commons_.gpu->after_work([rest, in_use = *inputs_] { rest.complete(); });
  return true;
}

void remote_context::emit(std::string_view output_name, task output) {
  if (parent_ != nullptr) {
    if (task_access::lineage_of(output) != task_access::lineage_of(*parent_)) {
      task_access::inherit_fields(output, *parent_);
      task_access::set_lineage(output, task_access::lineage_of(*parent_));
    }
    emitted_bytes_ += task_access::weight_bytes(output);
  }
  if (commons_.gpu != nullptr) {
    const task given = output;
    for (const auto& [name, value] : given.tensors()) {
      if (value.on_gpu() && !borrower::is_lent(value)) {
        output.set_tensor(name, commons_.gpu->snapshot(value));
      }
    }
  }
  if (held_) {
    held_->emplace_back(output_name, std::move(output));
    return;
  }
  attachments beside;
  beside.add_text(output_name);
  borrower::describe(output, beside, *inputs_, parents_);
  commons_.node.note_emission(std::move(beside));
}

completion remote_context::defer() {
  const std::uint64_t step = commons_.node.ask(message::defer{}).step;
  has_deferred_ = true;
  return detail::completion_state::make(
      {.deferral = step},
      [&node = commons_.node, parents = task_access::ancestry_of(*inputs_)](actor_notice ending) {
        tell_ending(node, std::exchange(ending, {}), parents);
        node.tell_releases();
      });
}

std::function<void()> remote_context::waker() {
  if (!has_waker_) {
    commons_.node.ask(message::keep_waker{instance_});
    has_waker_ = true;
  }
  return [&node = commons_.node, instance = instance_] { node.tell(message::wake{instance}); };
}

void remote_context::set_timer(duration delay, std::string_view name) {
  commons_.node.note(message::set_timer{delay, std::string(name)});
}

void remote_context::cancel_timer(std::string_view name) {
  commons_.node.note(message::cancel_timer{std::string(name)});
}

void remote_context::retire() { commons_.node.note(message::retire{}); }

void remote_context::request_commit() { commons_.node.note(message::request_commit{}); }

void remote_context::set_total(std::uint64_t tasks) {
  commons_.node.note(message::set_total{tasks});
}

task remote_context::latest(std::string_view leader) const {
  versioned_task& known = commons_.leaders[std::string(leader)];
  attachments received;
  const auto answer =
      commons_.node.ask(message::latest{std::string(leader), known.version}, received);
  if (answer.version != known.version) {
    known = {answer.version, commons_.node.loans().accept_task(received)};
    borrower::map_pages_of(known.value);
  }
  return known.value;
}

std::uint64_t remote_context::version(std::string_view leader) const {
  return commons_.node.ask(message::version{std::string(leader)}).version;
}

void remote_context::parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) {
  const int threads = static_cast<int>(std::min<std::size_t>(count, commons_.cores));
  if (threads < 2 || is_in_loop || on_gpu()) {
    for (std::size_t iteration = 0; iteration < count; ++iteration) {
      body(iteration);
    }
    return;
  }
  parallel_loop loop(count, body);
  commons_.node.ask(message::widen{threads});
  run_on_threads(loop, threads, memory_account::current());
  commons_.node.note(message::narrow{});
  commons_.node.flush();
  if (const std::exception_ptr failure = loop.join()) {
    std::rethrow_exception(failure);
  }
}

void* remote_context::stream() const { return gpu::current_stream()->handle(); }
int remote_context::sm_count() const { return gpu::current_stream()->sm_count(); }
void remote_context::pace() { gpu::current_stream()->pace(); }

std::vector<held_gpu> remote_context::gpus() const {
  if (!on_gpu()) {
    return {};
  }
  return {{memory_account::current()->device()->description().ordinal, stream()}};
}

tensor remote_context::allocate(dtype type, const std::vector<std::int64_t>& shape) {
  const std::size_t bytes = detail::lay_out(type, shape).size * detail::element_bytes(type);
  const std::shared_ptr<std::byte> grant =
      commons_.node.borrow(bytes, !on_gpu() && bytes >= gpu::mapped_from, true);
  if (grant) {
    return tensor_access::unpack(type, shape, {grant, bytes});
  }
  const gpu::block_source_scope private_memory(nullptr);
  return borrower::charge_to(
      grant, on_gpu() ? detail::allocate_for(*memory_account::current(), type, shape)
                      : tensor_access::unpack(type, shape, gpu::allocate_host(bytes)));
}

tensor remote_context::to_device(const tensor& source) {
  if (source.is_contiguous() && source.on_gpu() == on_gpu()) {
    return source;
  }
  if (on_gpu()) {
    const auto grant = commons_.node.borrow(source.size_bytes(), false, true);
    return borrower::charge_to(grant, detail::place_for(*memory_account::current(), source));
  }
  tensor copy = allocate(source.type(), {source.shape().begin(), source.shape().end()});
  detail::pack_on_host(tensor_access::body_of(source), copy.mutable_bytes().data());
  return copy;
}

tensor remote_context::collective(const message::collective& question, const tensor& values) {
  attachments beside;
  borrower::describe(values, beside);
  attachments received;
  commons_.node.ask(question, received, std::move(beside));
  const tensor result = commons_.node.loans().accept(received);
  return values.on_gpu() ? to_device(result) : result;
}

void remote_context::all_reduce(tensor& values) {
  values = collective({message::all_reduce{}}, values);
}

tensor remote_context::all_gather(const tensor& part) {
  return collective({message::all_gather{}}, part);
}

void remote_context::broadcast(tensor& values, int root) {
  values = collective({message::broadcast{root}}, values);
}

duration remote_context::elapsed() const {
  return std::chrono::steady_clock::now().time_since_epoch() - origin_.load();
}

std::filesystem::path remote_context::output_path(const std::filesystem::path& relative) const {
  return commons_.node.ask(message::output_path{relative.string()}).path;
}

void remote_context::log(std::string_view line) {
  commons_.node.note(message::log{std::string(line)});
  commons_.node.flush();
}

}  // namespace spillway::workers
