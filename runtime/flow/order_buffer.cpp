#include "runtime/flow/order_buffer.hpp"

#include <algorithm>

namespace spillway {

order_front* order_buffer::front_at(std::uint64_t joint) {
  const auto found = std::ranges::find(fronts_, joint, &order_front::joint);
  return found == fronts_.end() ? nullptr : &*found;
}

void order_buffer::add(task_envelope arrived) {
  const auto own = std::ranges::find(arrived.spans, orderer_, &order_span::orderer);
  const auto span = own != arrived.spans.end() ? std::optional(*own) : std::nullopt;
  order_front* const front = span ? front_at(span->from) : nullptr;
  waiting_ = waiting_ + queue_size{1, arrived.bytes};
  if (front != nullptr || (!span && early_.empty())) {
    release(std::move(arrived), front);
  } else {
    if (span) {
      early_.emplace(span->from, early_task{std::move(arrived), span->to, ++arrivals_});
      early_arrivals_.insert(early_arrivals_.end(), arrivals_);
    } else {
      sourceless_.emplace_back(++arrivals_, std::move(arrived));
    }
  }
  if (front != nullptr) {
    advance(*front, span->to);
  }
}

void order_buffer::add(const order_span& gap) {
  if (order_front* const front = front_at(gap.from)) {
    advance(*front, gap.to);
    return;
  }
  std::uint64_t from = gap.from;
  gap_end end{gap.to, (gap.to & source_joint_bit) != 0 ? gap.to : 0};
  if (const auto before = gap_starts_.extract(from)) {
    from = before.mapped();
    end.source_joint = std::max(end.source_joint, gap_ends_[from].source_joint);
  }
  if (const auto after = gap_ends_.extract(end.to)) {
    end = {after.mapped().to, std::max(end.source_joint, after.mapped().source_joint)};
  }
  gap_ends_[from] = end;
  gap_starts_[end.to] = from;
}

void order_buffer::advance(order_front& front, std::uint64_t joint) {
  const auto pass = [&](std::uint64_t passed) {
    if ((passed & source_joint_bit) != 0) {
      front.index = passed - joint_before(front.source, 0);
    }
  };
  for (;;) {
    front.joint = joint;
    pass(joint);
    if (const auto gap = gap_ends_.extract(joint)) {
      pass(gap.mapped().source_joint);
      joint = gap.mapped().to;
      gap_starts_.erase(joint);
    } else if (auto early = early_.extract(joint)) {
      joint = early.mapped().to;

      early_arrivals_.erase(early.mapped().arrival);
      release(std::move(early.mapped().content), &front);
    } else {
      break;
    }
  }
  for (; !sourceless_.empty() &&
         (early_.empty() || sourceless_.front().first < *early_arrivals_.begin());
       sourceless_.pop_front()) {
    release(std::move(sourceless_.front().second), nullptr);
  }
}

void order_buffer::release(task_envelope waited, const order_front* front) {
  if (on_release) {
    on_release(waited, front);
  }
  --waiting_.tasks;
  waiting_.bytes -= waited.bytes;
  std::erase_if(waited.spans, [&](const order_span& span) { return span.orderer == orderer_; });
  released_.push(std::move(waited));
}

void order_buffer::visit(const envelope_visitor& see) {
  std::vector<std::pair<std::uint64_t, task_envelope*>> by_arrival;
  by_arrival.reserve(waiting_.tasks);
  for (auto& [joint, early] : early_) {
    by_arrival.emplace_back(early.arrival, &early.content);
  }
  for (auto& [arrival, content] : sourceless_) {
    by_arrival.emplace_back(arrival, &content);
  }
  std::ranges::sort(by_arrival);
  for (const auto& [arrival, content] : by_arrival) {
    see(*content);
  }
}

std::vector<order_span> order_buffer::gaps() const {
  std::vector<order_span> all;
  for (const auto& [from, end] : gap_ends_) {
    // A front learns its index from the last of its source's joints that it passes.
    if (end.source_joint != 0 && end.source_joint != end.to) {
      all.push_back({orderer_, from, end.source_joint});
      all.push_back({orderer_, end.source_joint, end.to});
    } else {
      all.push_back({orderer_, from, end.to});
    }
  }
  return all;
}

}  // namespace spillway
