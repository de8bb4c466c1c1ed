#include "runtime/flow/peer_links.hpp"

#include <algorithm>
#include <utility>

#include "runtime/base/quotient.hpp"
#include "runtime/model/replica_places.hpp"

namespace spillway {
namespace {
using namespace std::chrono_literals;

// What a move between nodes is taken to cost: figures for TCP, so that errors favour staying.
constexpr duration link_latency = 100us;
constexpr duration handling_per_task = 5us;
constexpr double bytes_per_nanosecond = 2;

/// The work sent ahead to a peer, to keep it busy while its credit travels back.
constexpr duration work_ahead = 3ms;
/// A task that has waited this long is sent even to a peer that may well be in a step of its own.
constexpr duration patience = 20ms;

/// The most peers that are compared for one task.
constexpr std::size_t most_compared = 16;

duration handling_cost(const task_envelope& moved) {
  return handling_per_task + scaled(duration(moved.bytes), 1 / bytes_per_nanosecond);
}

}  // namespace

peer_links::peer_links(const plan& planned, int rank, std::vector<live_tasks>& live)
    : plan_(planned),
      rank_(rank),
      live_(live),
      links_(planned.stages.size(), std::vector<link>(planned.nodes())),
      agendas_(planned.stages.size(), {.next_asked = static_cast<std::size_t>(rank)}),
      remote_costs_(planned.stages.size()) {
  for (stage_id stage = 0; stage < planned.stages.size(); ++stage) {
    auto& outputs = trees_.emplace_back();
    for (std::size_t output = 0; output < planned.stages[stage].outputs.size(); ++output) {
      outputs.emplace_back(planned, stage, output, rank);
    }
  }
}

peer_links::window peer_links::window_for(stage_id stage, const task_queue& queue,
                                          duration task_cost) const {
  const planned_stage& planned = plan_.stages[stage];
  // Every other node may be sending too, and together they should not double the queue.
  const std::size_t senders = plan_.nodes() - 1;
  const std::size_t bytes = quotient(queue.limit().bytes / 2, senders);
  if (!spills(planned)) {
    return {{quotient(queue.limit().tasks, senders), bytes}};
  }
  if (planned.is_resident) {
    return {{planned.concurrency, bytes}};
  }
  const std::size_t ahead = task_cost > 0ns ? quotient(work_ahead, task_cost) : 0;
  const bool batches_blocks = planned.gets_blocks && planned.blocks == block_use::columns;
  return {{queue.limit().tasks, bytes},
          (batches_blocks || !planned.states_batch ? 1 : planned.batch) + ahead};
}

bool peer_links::has_room(stage_id stage, int peer, const window& allowed) const {
  const queue_size in_flight = links_[stage][peer].in_flight;
  return in_flight.tasks == 0 ||
         (!in_flight.reaches(allowed.most) &&
          (!allowed.per_core || in_flight.tasks <= plan_.cluster.cores[peer] * *allowed.per_core));
}

double peer_links::crowding(stage_id stage, int peer, std::size_t assumed) const {
  const link& to_peer = links_[stage][peer];
  const double partitions = plan_.stages[stage].guaranteed[peer];
  return static_cast<double>(to_peer.peer_backlog + to_peer.in_flight.tasks + assumed) /
         (partitions > 0 ? partitions : 1);
}

std::optional<int> peer_links::least_crowded(stage_id stage, const task_queue& queue,
                                             duration task_cost, bool may_burst) {
  const std::span<const int> ranks = entry_ranks(plan_.stages[stage]);
  std::size_t& next = agendas_[stage].next_asked;
  std::optional<std::size_t> best;
  std::pair<bool, double> least;
  const window allowed = window_for(stage, queue, task_cost);
  next %= ranks.size();
  for (std::size_t seen = 0, compared = 0; seen < ranks.size() && compared < most_compared;
       ++seen) {
    const std::size_t position = std::exchange(next, next + 1 == ranks.size() ? 0 : next + 1);
    const int peer = ranks[position];
    const bool is_burst = plan_.cluster.is_burst(peer);
    compared += is_burst ? 0 : 1;
    if (peer == rank_ || (is_burst && !may_burst) || !has_room(stage, peer, allowed)) {
      continue;
    }
    if (const std::pair reluctance(is_burst, crowding(stage, peer, 1));
        !best || reluctance < least) {
      best = position;
      least = reluctance;
    }
  }
  if (!best) {
    return std::nullopt;
  }
  // Equals take turns, since a peer that is in steps and has no backlog looks as free as any.
  next = *best + 1;
  return ranks[*best];
}

void peer_links::deliver(stage_id stage, int peer, task_envelope sent) {
  const planned_stage& planned = plan_.stages[stage];
  auto& deliveries = outgoing_[peer].deliveries;
  if (deliveries.empty() || deliveries.back().stage != stage) {
    deliveries.push_back({.stage = stage, .spilled = spills(planned) && planned.runs_on(rank_)});
  }
  ++links_[stage][peer].in_flight.tasks;
  links_[stage][peer].in_flight.bytes += sent.bytes;
  live_[planned.commit_group].sent(sent.epoch, rank_, peer);
  deliveries.back().envelopes.push_back(std::move(sent));
}

bool peer_links::forward(stage_id stage, int peer, task_line& tasks, const task_queue& queue) {
  const std::size_t before = tasks.size().tasks;
  if (before == 0) {
    return false;
  }
  const window allowed = window_for(stage, queue, {});
  while (!tasks.is_empty() && has_room(stage, peer, allowed)) {
    deliver(stage, peer, tasks.pop());
  }
  return tasks.size().tasks < before;
}

bool peer_links::route(stage_id stage, task_queue& queue) {
  const std::size_t before = queue.movable();
  while (queue.movable() > 0) {
    const std::optional<int> peer = least_crowded(stage, queue, remote_costs_[stage].task, true);
    if (!peer) {
      break;
    }
    deliver(stage, *peer, queue.pop_movable());
  }
  return queue.movable() < before;
}

bool peer_links::spill(stage_id stage, task_queue& queue, local_pace pace, run_time now) {
  const std::size_t before = queue.movable();
  const double partitions =
      std::max(plan_.stages[stage].guaranteed[rank_], static_cast<double>(pace.running));
  while (queue.movable() > 0) {
    const duration waited = now - queue.front().queued_at;
    // Until a first task has been timed, the wait so far is the only sign of what one costs.
    const duration cost = pace.task_cost > 0ns ? pace.task_cost : waited;
    const duration handling = handling_cost(queue.front());

    const auto waiting = static_cast<double>(queue.size().tasks + queue.held());
    const duration wait_here = scaled(cost, waiting / partitions);
    if (cost <= handling || wait_here <= link_latency + handling) {
      break;
    }
    const std::optional<int> peer = least_crowded(stage, queue, cost, waited >= patience);
    if (!peer) {
      break;
    }
    const duration wait_there = scaled(cost, crowding(stage, *peer, waited < patience ? 1 : 0));
    if (wait_here <= wait_there + link_latency + handling) {
      break;
    }
    deliver(stage, *peer, queue.pop_movable());
  }
  return queue.movable() < before;
}

bool peer_links::spread(stage_id stage, task_envelope& moved, const task_queue& queue,
                        std::size_t load) {
  const std::optional<int> peer = least_crowded(stage, queue, {}, false);
  if (!peer || crowding(stage, *peer, 1) * plan_.stages[stage].guaranteed[rank_] >=
                   static_cast<double>(load + 1)) {
    return false;
  }
  deliver(stage, *peer, std::move(moved));
  return true;
}

void peer_links::owe(int peer, stage_id stage, std::size_t bytes) {
  if (links_[stage][peer].owed.tasks++ == 0) {
    agendas_[stage].owed.push_back(peer);
  }
  links_[stage][peer].owed.bytes += bytes;
}

void peer_links::pay(stage_id stage, std::size_t backlog, step_costs costs) {
  agenda& due = agendas_[stage];
  const auto tell = [&](int peer) {
    link& to_peer = links_[stage][peer];
    if (to_peer.owed.tasks > 0 || to_peer.told_busy) {
      const queue_size owed = std::exchange(to_peer.owed, {});
      outgoing_[peer].credits.push_back({stage, owed.tasks, owed.bytes, backlog, costs});
      if (!std::exchange(to_peer.told_busy, backlog > 0) && backlog > 0) {
        due.told_busy.push_back(peer);
      }
    }
  };
  std::ranges::for_each(due.owed, tell);
  due.owed.clear();
  const bool has_fallen = backlog < std::exchange(due.backlog_told, backlog);
  if (backlog == 0) {
    std::ranges::for_each(due.told_busy, tell);
    due.told_busy.clear();
  } else if (has_fallen && plan_.stages[stage].is_resident) {
    std::ranges::for_each(due.told_busy, tell);
  }
}

void peer_links::receive(int peer, const flow_message::credit& credit) {
  link& to_peer = links_[credit.stage][peer];
  to_peer.in_flight.tasks -= credit.tasks;
  to_peer.in_flight.bytes -= credit.bytes;
  to_peer.peer_backlog = credit.backlog;
  if (credit.costs.task > 0ns || credit.costs.row > 0ns) {
    remote_costs_[credit.stage] = credit.costs;
  }
}

void peer_links::publish(stage_id stage, std::size_t output, const versioned_task& latest) {
  trees_[stage][output].send(latest, outgoing_);
}

bool peer_links::assemble(int peer, flow_message::publication& piece) {
  outgoing_[peer].receipts.push_back({piece.stage, piece.output});
  return trees_[piece.stage][piece.output].assemble(piece);
}

void peer_links::receive(int peer, const flow_message::publication_receipt& receipt,
                         const versioned_task& latest) {
  trees_[receipt.stage][receipt.output].hear_receipt(peer);
  publish(receipt.stage, receipt.output, latest);
}

void peer_links::send(int peer, flow_message::replica_batch share) {
  live_tasks& live = live_[plan_.stages[share.stage].commit_group];
  live.sent(share.epoch, rank_, peer);
  for (const task_envelope& each : share.envelopes) {
    live.sent(each.epoch, rank_, peer);
  }
  outgoing_[peer].replica_batches.push_back(std::move(share));
}

// A commit needs every link of the chain between its open tasks, so it waits for gaps too.
void peer_links::send(int peer, const order_span& gap) {
  live_tasks& live = live_[plan_.stages[gap.orderer].commit_group];
  live.add(gap.epoch, 1);
  live.sent(gap.epoch, rank_, peer);
  outgoing_[peer].gaps.push_back(gap);
}

std::map<int, flow_message> peer_links::take_messages() {
  for (const stage_id stage : take_drained()) {
    for (const int peer : intake_ranks(plan_.stages[stage])) {
      if (peer != rank_) {
        outgoing_[peer].drained.push_back(stage);
      }
    }
  }
  return std::exchange(outgoing_, {});
}

}  // namespace spillway
