#include "runtime/execution/stage_instance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/data/device_tensor.hpp"
#include "runtime/memory/node_memory.hpp"
#include "runtime/memory/storage.hpp"
#include "runtime/memory/tenant.hpp"

namespace spillway {

stage_instance::stage_instance(const plan& planned, stage_id stage, int rank, std::size_t number,
                               std::shared_ptr<gpu::open_device> device, node_memory& memory)
    : plan_(planned),
      planned_(planned.stages[stage]),
      rank_(rank),
      device_(std::move(device)),
      memory_(memory.admit(stage, device_)),
      router_(planned, stage, rank, number),
      batch_limit_(planned_.batch) {}

void stage_instance::execute(stint& work, lane_services& lane) {
  lane_ = &lane;
  width_ = work.width;
  work.outcome.began = lane.now();
  const tenant::scope as_tenant(*memory_);
  try {
    memory_->enter();
    take_steps(work);
  } catch (const std::exception& error) {
    work.outcome.failure = describe_failure(error.what());
  } catch (...) {
    work.outcome.failure = describe_failure("it threw something that is not a std::exception");
  }
  if (work.outcome.failure) {
    work.outcome.failed_tasks = router_.inputs().size();
    work.outcome.ended = lane.now();
    try {
      lane.stream().finish();             // Its tensors must not move under its kernels.
    } catch (const gpu::device_error&) {  // NOLINT(bugprone-empty-catch): the first failure counts.
    }
  } else if (detail::generator_access::coroutine_of(generator_) || router_.has_set_aside()) {
    work.outcome.resume_at = resume_at_;
  }
  memory_->leave();
}

void stage_instance::take_steps(stint& work) {
  stint::ending& outcome = work.outcome;
  make_first_call(work);
  std::size_t emitted = 0;
  std::size_t emitted_bytes = 0;
  for (;;) {
    advance(outcome);
    // Outputs are whole, and inputs free to go, only once the device has done its part.
    lane_->stream().finish();
    memory_->end_step();
    if (!detail::generator_access::coroutine_of(generator_)) {
      link_.end_turn(call_ == std::string_view("finish"));
    }
    outcome.ended = lane_->now();
    ++outcome.steps;
    emitted += emitted_.size();

    std::unique_lock lock(work.recall_mutex);
    emitted_bytes += hand_over(work);
    if (work.recalled || outcome.steps >= work.most_steps || emitted >= work.room_tasks ||
        emitted_bytes >= work.room_bytes || outcome.ended - outcome.began >= 2 * stint_length) {
      return;
    }
    if (detail::generator_access::coroutine_of(generator_)) {
      if (resume_at_ > outcome.ended) {
        return;
      }
    } else if (!claim_inputs(work)) {
      return;
    }
  }
}

void stage_instance::make_first_call(stint& work) {
  // A task sees one version throughout. A source has no task, and moves on to the newest.
  const bool keeps_versions = work.begins_with == stint::call::resume && !planned_.kind.is_source;
  if (!keeps_versions && work.begins_with != stint::call::start) {
    leaders_.swap(work.leaders);
  }
  switch (work.begins_with) {
    case stint::call::start:
      router_.open(call_ = "start");
      fresh_call_ = stint::call::start;
      break;
    case stint::call::produce:
      call_ = "produce";
      generator_ = stage_->produce(*this);
      break;
    case stint::call::step:
    case stint::call::resume:
      if (!detail::generator_access::coroutine_of(generator_)) {
        const std::scoped_lock lock(work.recall_mutex);
        // A replica takes its step even if the round has left it nothing.
        if (!claim_inputs(work) && work.begins_with == stint::call::step) {
          router_.open(call_ = "step");
          fresh_call_ = stint::call::step;
        }
      }
      break;
    case stint::call::finish:
      generator_ = {};  // A source that is drained never resumes.
      router_.open(call_ = "finish");
      generator_ = stage_->finish(*this);
      break;
  }
}

bool stage_instance::claim_inputs(stint& work) {
  const std::size_t count = std::min(work.batch, work.inputs.size() - work.inputs_taken);
  if (router_.has_set_aside()) {
    router_.open_set_aside(batch_limit_.tasks());
  } else if (count > 0) {
    router_.open(std::span(work.inputs).subspan(work.inputs_taken, count));
    work.inputs_taken += count;
    if (!planned_.gather) {
      router_.set_aside_after(batch_limit_.tasks());
    }
  } else {
    return false;
  }
  fresh_call_ = stint::call::step;
  return true;
}

// Takes one step. A call that ran out of memory is made again, while nothing of it has been seen.
void stage_instance::advance(stint::ending& outcome) {
  // Replicas must all make the same calls.
  const bool repeatable = fresh_call_ && planned_.replicas == 1;
  memory_->set_repeatable(repeatable);
  for (;;) {
    try {
      make_call();
      return;
    } catch (const crowded_out&) {
      if (!repeatable) {
        throw;
      }
      abandon_call(outcome);
      memory_->give_way();
    } catch (const out_of_memory&) {
      if (!repeatable || planned_.gather || router_.inputs().size() < 2) {
        throw;
      }
      abandon_call(outcome);
      batch_limit_.overflowed(router_.inputs().size());
      router_.set_aside_after(batch_limit_.tasks());
    }
  }
}

void stage_instance::make_call() {
  if (fresh_call_ == stint::call::start) {
    stage_ = planned_.make();
    stage_->start(*this);
  } else if (fresh_call_ && !detail::generator_access::coroutine_of(generator_)) {
    generator_ = stage_->step(router_.inputs(), *this);
  }
  if (detail::generator_access::coroutine_of(generator_)) {
    resume();
  }
}

void stage_instance::abandon_call(stint::ending& outcome) {
  outcome.retried += router_.inputs().size();
  lane_->stream().finish();
  generator_ = {};
  emitted_.clear();
  if (fresh_call_ == stint::call::start) {
    stage_.reset();
  }
}

void stage_instance::resume() {
  resume_at_ = {};
  detail::generator_access::coroutine_of(generator_).resume();
  generator::promise_type& promise = detail::generator_access::coroutine_of(generator_).promise();
  if (promise.failure) {
    std::rethrow_exception(promise.failure);
  }
  if (detail::generator_access::coroutine_of(generator_).done()) {
    generator_ = {};
  } else if (task* output = std::get_if<task>(&promise.yielded)) {
    emit(std::move(*output));
  } else if (const wait_until* pause = std::get_if<wait_until>(&promise.yielded)) {
    resume_at_ = std::clamp(pause->time, run_time(1), never - run_time(1));
  }
}

// Returns the bytes emitted.
std::size_t stage_instance::hand_over(stint& work) {
  const std::size_t completed_before = work.results.latencies.size();
  std::size_t bytes = 0;
  for (auto& [output, item] : emitted_) {
    bytes += router_.route(output, std::move(item), leaders_, work.outcome.ended, work.results);
  }
  if (!emitted_.empty() || !detail::generator_access::coroutine_of(generator_)) {
    fresh_call_.reset();
  }
  emitted_.clear();
  if (!detail::generator_access::coroutine_of(generator_)) {
    batch_limit_.fitted(router_.inputs().size());
    router_.close(work.outcome.ended, work.results);
  } else if (resume_at_ != run_time()) {
    router_.set_due(resume_at_);
  }
  work.outcome.completed += work.results.latencies.size() - completed_before;
  return bytes;
}

void stage_instance::emit_on(std::size_t output, task item) {
  for (const auto& [name, value] : item.tensors()) {
    if (storage* const stored = detail::tensor_access::body_of(value).stored) {
      stored->mark_emitted();
    }
  }
  emitted_.emplace_back(output, std::move(item));
}

void stage_instance::emit(task output) { emit_on(0, std::move(output)); }

void stage_instance::emit(std::string_view output_name, task output) {
  const auto found = std::ranges::find(planned_.outputs, output_name, &planned_output::name);
  if (found == planned_.outputs.end()) {
    throw std::invalid_argument(fmt::format(
        R"(it emitted on "{}", which its traits do not list as an output)", output_name));
  }
  emit_on(found - planned_.outputs.begin(), std::move(output));
}

const versioned_task& stage_instance::followed(std::string_view leader) const {
  const auto& follows = planned_.follows;
  const auto found = leader.empty() && follows.size() == 1
                         ? follows.begin()
                         : std::ranges::find(follows, leader, &followed_output::name);
  if (found == follows.end()) {
    std::vector<std::string_view> names;
    std::ranges::transform(follows, std::back_inserter(names), &followed_output::name);
    throw std::invalid_argument(
        follows.empty() ? "it asked for a leader's latest task, but it has no `follows`"
                        : fmt::format(R"(it asked for the latest of "{}", but it follows "{}")",
                                      leader, fmt::join(names, R"(" and ")")));
  }
  if (leaders_.empty()) {
    throw std::logic_error("a leader's latest task is not available in start()");
  }
  return leaders_[found - follows.begin()];
}

task stage_instance::latest(std::string_view leader) const { return followed(leader).value; }

std::uint64_t stage_instance::version(std::string_view leader) const {
  return followed(leader).version;
}

void stage_instance::parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) {
  lane_->stream().finish();  // Helpers cannot wait for it before they read a tensor.
  lane_->parallel_for(count, [&](std::size_t iteration) {
    const tenant::scope as_tenant(*memory_);
    body(iteration);
  });
}

bool stage_instance::on_gpu() const { return device_->description().kind == gpu::device_kind::gpu; }

tensor stage_instance::allocate(dtype type, const std::vector<std::int64_t>& shape) {
  return detail::allocate_for(*memory_, type, shape);
}

tensor stage_instance::to_device(const tensor& source) {
  return detail::place_for(*memory_, source);
}

void stage_instance::log(std::string_view line) {
  lane_->notify(fmt::format("{}: {}", planned_.name, line));
}

void stage_instance::join(transport::switchboard& board,
                          transport::host_collectives::membership own) {
  own.on_waiting = [this](bool waiting) { lane_->await_replicas(waiting); };
  link_ = replica_link(board, std::move(own), device_->description());
}

std::filesystem::path stage_instance::output_path(const std::filesystem::path& relative) const {
  std::filesystem::path path = lane_->run_folder() / relative;
  std::filesystem::create_directories(path.parent_path());
  return path;
}

std::string stage_instance::describe_failure(std::string_view cause) const {
  const batch& inputs = router_.inputs();
  std::string where = fmt::format("in {}()", call_);
  if (inputs.size() == 1) {
    where = fmt::format("on task {}", inputs.front().id());
  } else if (!inputs.empty()) {
    where = fmt::format("on {} tasks from {} on", inputs.size(), inputs.front().id());
  }
  return fmt::format(R"(stage "{}" failed {}{}: {})", planned_.name, where,
                     plan_.nodes() > 1 ? fmt::format(" (node {})", rank_) : "", cause);
}

}  // namespace spillway
