#include <fmt/format.h>

#include <algorithm>

#include "runtime/flow/inboxes.hpp"
#include "runtime/flow/order_buffer.hpp"
#include "runtime/flow/task_router.hpp"

namespace spillway {
namespace {

/// Where the stage states no limit. One that is slow has a short queue, but the stages before it
/// still finish far out of order.
constexpr std::size_t usual_buffer_tasks = 1024;

/// Its buffer takes all that comes, so that the task it waits for is never shut out. When the
/// buffer is full, it has every node pause the work that would only add to it.
class ordered_inbox final : public inbox {
 public:
  ordered_inbox(task_router& router, stage_flow& stage, inbox& next,
                std::vector<order_front> fronts)
      : inbox(router, stage), next_(next), buffer_(stage.id, std::move(fronts)), pause_{stage.id} {
    if (stage.planned.has_bounded_loop()) {
      open_window();
    }
  }

  void add(std::span<task_envelope> together) override {
    for (task_envelope& each : together) {
      buffer_.add(std::move(each));
    }
    pass_on();
  }
  void add_gap(const order_span& gap) override {
    buffer_.add(gap);
    pass_on();
  }

  void review() override {
    if (window_) {
      return;
    }
    const std::vector<order_front>& fronts = buffer_.fronts();
    queue_size limit = stage().queue.limit();
    limit.tasks = stage().planned.queue_tasks.value_or(std::max(limit.tasks, usual_buffer_tasks));
    const bool is_full = buffer_.waiting().reaches(limit) && fronts != excused_fronts_;
    if (is_full ? fronts == pause_.fronts : pause_.fronts.empty()) {
      return;
    }
    pause_ = {stage().id, pause_.number + 1, is_full ? fronts : std::vector<order_front>()};
    for (int peer = 0; peer < router().planned().nodes(); ++peer) {
      if (peer != router().rank()) {
        router().links().to(peer).pauses.push_back(pause_);
      }
    }
    router().pauses().obey(pause_);
  }

  // Tasks that wait for their turn count while some are ready, so they never keep out the one that
  // they wait for.
  [[nodiscard]] queue_size backlog() const override {
    const queue_size ready = next_.backlog();
    return ready.tasks > 0 ? ready + buffer_.waiting() : ready;
  }
  [[nodiscard]] std::size_t waiting() const override { return buffer_.waiting().tasks; }
  [[nodiscard]] bool holds_back() const override { return waiting() > 0; }
  [[nodiscard]] std::optional<std::string> awaited() const override {
    if (waiting() == 0) {
      return std::nullopt;
    }
    const std::vector<order_front>& fronts = buffer_.fronts();
    return "the next task in order" +
           (fronts.size() == 1 ? fmt::format(", from index {}", fronts.front().index) : "");
  }

  void visit(const envelope_visitor& see) override { buffer_.visit(see); }
  void record(open_tasks& open) const override {
    open.set_fronts(buffer_.fronts());
    for (const order_span& gap : buffer_.gaps()) {
      open.add(gap);
    }
  }

  [[nodiscard]] bool has_own_messages() const override { return true; }
  void receive(int /*peer*/, flow_message& message) override {
    for (const auto& [orderer, pause] : message.resume_requests) {
      if (orderer == stage().id && pause == pause_.number) {
        excused_fronts_ = pause_.fronts;
        router().changed(orderer);
      }
    }
  }

 private:
  void open_window() {
    const planned_stage& planned = stage().planned;
    const order_front& gate = buffer_.fronts().front();
    stage().window = &window_.emplace(
        *planned.loop->max_lag,
        planned.replicated ? planned.replicas * planned.batch : planned.batch_least, gate.index,
        router()[gate.source].position);
    buffer_.on_release = [this](const task_envelope& input, const order_front* at) {
      // A group is one input, and its parts come one after another.
      const auto mark = std::ranges::find(input.marks, stage().id, &group_mark::gatherer);
      if (mark == input.marks.end() || std::exchange(last_group_, mark->group) != mark->group) {
        window_->add_input(at != nullptr ? std::optional(at->index) : std::nullopt);
      }
    };
  }

  void pass_on() {
    if (window_) {
      window_->resolve_until(buffer_.fronts().front().index);
    }
    while (!buffer_.released().is_empty()) {
      task_envelope in_order = buffer_.released().pop();
      next_.add({&in_order, 1});
    }
  }

  inbox& next_;
  order_buffer buffer_;
  /// In force while it has fronts.
  flow_message::order_pause pause_;
  /// Where a request to resume ended the last pause.
  std::vector<order_front> excused_fronts_;
  /// For a leader that is under a `max_lag`. That bounds the buffer, so it needs no pauses.
  std::optional<lag_window> window_;
  std::optional<std::uint64_t> last_group_;
};

}  // namespace

std::unique_ptr<inbox> make_ordered_inbox(task_router& router, stage_flow& stage, inbox& next,
                                          std::vector<order_front> fronts) {
  return std::make_unique<ordered_inbox>(router, stage, next, std::move(fronts));
}

}  // namespace spillway
