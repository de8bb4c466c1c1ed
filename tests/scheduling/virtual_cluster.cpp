#include "tests/scheduling/virtual_cluster.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "gpu/host/open_host.hpp"
#include "runtime/memory/node_memory.hpp"

namespace spillway::test {
namespace {
using namespace std::chrono_literals;

/// The clock of the stint that is being executed.
run_time stint_clock;
/// What that stint has asked to happen later.
std::vector<std::pair<run_time, std::function<void()>>> outside_events;

/// The host's memory and calls, under the description of whichever device is wanted.
const std::shared_ptr<gpu::open_device>& host(device_id posing_as = host_device_id) {
  static const auto cores = gpu::open_host({});
  static const auto card = gpu::open_host({.kind = gpu::device_kind::gpu});
  return posing_as == host_device_id ? cores : card;
}

class virtual_lane final : public lane_services {
 public:
  explicit virtual_lane(std::shared_ptr<notice_box> notices) : notices_(std::move(notices)) {}

  [[nodiscard]] run_time now() const override { return stint_clock; }
  [[nodiscard]] std::shared_ptr<notice_box> notices() const override { return notices_; }
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) override {
    for (std::size_t iteration = 0; iteration < count; ++iteration) {
      body(iteration);
    }
  }
  [[nodiscard]] gpu::stream& stream() const override { return host()->stream_on(0, 1, {}); }
  void notify(const std::string& /*line*/) override {}
  [[nodiscard]] const std::filesystem::path& run_folder() const override { return folder_; }

 private:
  std::shared_ptr<notice_box> notices_;
  std::filesystem::path folder_;
};

}  // namespace

void spend(duration time) { stint_clock += time; }

void later(duration delay, std::function<void()> event) {
  outside_events.emplace_back(stint_clock + delay, std::move(event));
}

cluster_shape with_gpus(std::vector<int> cores, int gpus_per_node) {
  const gpu::device card{.kind = gpu::device_kind::gpu,
                         .partitions = {32, 32, 32, 32},
                         .memory_bytes = std::size_t{80} << 30};
  return {cores, std::vector(cores.size(), std::vector(gpus_per_node, card))};
}

virtual_cluster::node_state::node_state(const plan& planned, int own_rank,
                                        const restore_point* restored)
    : rank(own_rank),
      flow(planned, rank, restored),
      lanes(planned, rank, flow),
      remaining(lanes.lanes()) {
  for (device_id device = 0; device < planned.cluster.devices(rank); ++device) {
    rules.push_back(make_policy(planned, rank, device));
  }
}

virtual_cluster::virtual_cluster(plan planned, std::uint64_t seed,
                                 std::optional<restore_point> restored)
    : plan_(std::move(planned)),
      random_(seed),
      restored_(std::move(restored)),
      now_(restored_ ? restored_->time : run_time()) {
  for (int rank = 0; rank < plan_.nodes(); ++rank) {
    node_state& node = *nodes_.emplace_back(
        std::make_unique<node_state>(plan_, rank, restored_ ? &*restored_ : nullptr));
    node.under_review = true;
    at(now_, [this, &node] { review(node); });
  }
}

void virtual_cluster::at(run_time time, std::function<void()> event) {
  events_.emplace(time, std::move(event));
}

void virtual_cluster::review(node_state& node) {
  const bool active = node.lanes.review(now_);
  for (device_id device = 0; device < node.rules.size(); ++device) {
    std::vector<lease> leases = node.rules[device]->decide(node.lanes.load(device, now_));
    for (std::size_t partition = 0; partition < leases.size(); ++partition) {
      node.lanes.install(device, partition, std::move(leases[partition]));
    }
  }
  settle(node);
  node.under_review = active;
  if (active) {
    at(now_ + policy_interval, [this, &node] { review(node); });
  }
}

void virtual_cluster::settle(node_state& node, std::optional<lane_id> awake) {
  std::vector<dispatcher::order> orders;
  node.lanes.assign(now_, awake, orders);
  for (const auto& [what, lane] : orders) {
    if (what == dispatcher::order::kind::begin) {
      execute(node, lane);
    }
  }
  send_messages(node);
  for (commit& whole : node.flow.take_commits()) {
    at(now_ + 1us * (random_() % 3000), [this, &node, whole = std::move(whole)] {
      if (on_commit) {
        on_commit(whole);
      }
      node.flow.committed(whole.part, now_);
      settle(node);
    });
  }
  if (const run_time alarm = node.flow.alarm(); alarm < node.alarm_at) {
    node.alarm_at = alarm;
    at(std::max(alarm, now_), [this, &node, alarm] {
      if (node.alarm_at == alarm) {
        node.alarm_at = never;
        node.flow.ring(now_);
        settle(node);
      }
    });
  }
  if (!std::exchange(node.under_review, true)) {
    at(now_ + 50us, [this, &node] { review(node); });
  }
  if (on_settled) {
    on_settled(node);
  }
}

void virtual_cluster::send_messages(node_state& node) {
  for (auto& [peer, message] : node.flow.take_messages()) {
    run_time& arrival = last_arrival_[{node.rank, peer}];
    arrival = std::max<run_time>(
        arrival, now_ + 20us + 1us * (random_() % (random_() % 50 == 0 ? 5000 : 200)));
    at(arrival, [this, from = node.rank, &to = *nodes_[peer], sent = std::move(message)]() mutable {
      to.flow.receive(from, std::move(sent), now_);
      settle(to);
    });
  }
}

void virtual_cluster::cut_link(int one, int other, run_time until) {
  for (const auto& link : {std::pair(one, other), std::pair(other, one)}) {
    last_arrival_[link] = std::max(last_arrival_[link], until);
  }
}

void virtual_cluster::deliver_notices() {
  for (const auto& node : nodes_) {
    for (actor_notice& notice : node->notices->take()) {
      node->flow.hear(std::move(notice), now_);
      settle(*node);
    }
  }
}

// The steps are taken at once, and the lane then stays busy for as long as they claimed to take.
void virtual_cluster::execute(node_state& node, lane_id lane) {
  stint& work = node.lanes.work(lane);
  auto& runner = node.runners[{work.stage, work.device, work.instance}];
  if (!runner) {
    runner = std::make_unique<stage_runner>(
        plan_, work.stage, node.rank, 100 * work.device + work.instance, host(work.device),
        *std::make_shared<node_memory>(plan_, node.rank), restored_ ? &*restored_ : nullptr);
  }
  virtual_lane services(node.notices);
  stint_clock = now_;
  spend(1us);
  runner->execute(work, services);
  for (auto& [time, event] : std::exchange(outside_events, {})) {
    at(time, std::move(event));
  }
  work.recalled = true;  // Its results must not show before its time is up.
  node.remaining[lane] = stint_clock - now_;
  work.outcome.busy = node.remaining[lane];
}

// A step on a GPU goes as fast as the part of the card that it holds.
double virtual_cluster::speed(const node_state& node, lane_id lane) const {
  const dispatcher& lanes = node.lanes;
  if (!lanes.is_busy(lane) || lanes.is_parked(lane)) {
    return 0;
  }
  const device_id device = lanes.device_of(lane);
  return device == host_device_id ? 1
                                  : static_cast<double>(lanes.partitions_held(lane)) /
                                        plan_.cluster.partitions(node.rank, device);
}

run_time virtual_cluster::next_event() const {
  run_time next = events_.empty() ? never : events_.begin()->first;
  for (const auto& node : nodes_) {
    for (lane_id lane = 0; lane < node->lanes.lanes(); ++lane) {
      if (const double rate = speed(*node, lane); rate > 0) {
        next = std::min(next, now_ + std::chrono::ceil<duration>(node->remaining[lane] / rate));
      }
    }
  }
  return next;
}

void virtual_cluster::advance(run_time until) {
  for (const auto& node : nodes_) {
    for (lane_id lane = 0; lane < node->lanes.lanes(); ++lane) {
      node->remaining[lane] -= std::chrono::ceil<duration>((until - now_) * speed(*node, lane));
    }
  }
  now_ = until;
}

bool virtual_cluster::complete_one() {
  for (const auto& node : nodes_) {
    for (lane_id lane = 0; lane < node->lanes.lanes(); ++lane) {
      if (!node->lanes.is_busy(lane) || node->remaining[lane] > 0ns) {
        continue;
      }
      stint& work = node->lanes.work(lane);
      // The stint counted its latencies as if it had never been parked.
      for (duration& latency : work.results.latencies) {
        latency += std::max(now_ - work.outcome.ended, 0ns);
      }
      work.outcome.ended = now_;
      node->lanes.release(lane, now_);
      if (const auto stage = node->lanes.waiting_stage(lane)) {
        if (const run_time wake = node->flow.next_wake(*stage, now_); wake != never) {
          at(wake, [this, &own = *node] { settle(own); });
        }
      }
      settle(*node, lane);
      return true;
    }
  }
  return false;
}

void virtual_cluster::run(run_time limit) {
  for (run_time next = next_event(); next != never; next = next_event()) {
    advance(std::min(next, limit));
    if (next > limit) {
      return;
    }
    if (!complete_one()) {
      events_.extract(events_.begin()).mapped()();
    }
    deliver_notices();
  }
}

void virtual_cluster::drain() {
  for (const auto& node : nodes_) {
    node->flow.drain();
    settle(*node);
  }
}

stage_id virtual_cluster::id(std::string_view name) const {
  return std::ranges::find(plan_.stages, name, &planned_stage::name) - plan_.stages.begin();
}

coordinator virtual_cluster::verdict() const {
  coordinator judge(plan_.nodes());
  for (int round = 0; round < 3; ++round) {
    for (const auto& node : nodes_) {
      if (const auto& failure = node->flow.failure()) {
        judge.receive(node->rank, node_failure{*failure}, {});
      }
      judge.receive(node->rank, node_update{node->flow.progress(now_)}, {});
    }
  }
  return judge;
}

json virtual_cluster::report() const {
  const coordinator judge = verdict();
  return make_report(plan_, judge.progress(),
                     std::reduce(plan_.cluster.cores.begin(), plan_.cluster.cores.end()),
                     judge.status(), judge.error());
}

duration virtual_cluster::served(std::string_view name, gpu::device_kind kind) {
  duration total{};
  for (const auto& node : nodes_) {
    for (device_id device = 0; device < node->rules.size(); ++device) {
      const duration time = node->lanes.load(device, now_).stages[id(name)].served;
      if (device == host_device_id) {
        total += kind == gpu::device_kind::cpu ? time : 0ns;
      } else if (kind == gpu::device_kind::gpu) {
        total += time / plan_.cluster.partitions(node->rank, device);
      }
    }
  }
  return total;
}

}  // namespace spillway::test
