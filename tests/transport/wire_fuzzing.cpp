#include "tests/transport/wire_fuzzing.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <spillway/spillway.hpp>
#include <stdexcept>

#include "runtime/cluster/wire.hpp"
#include "runtime/data/lineage.hpp"
#include "runtime/flow/node_flow.hpp"
#include "runtime/planning/planner.hpp"
#include "transport/framing.hpp"
#include "transport/handshake.hpp"
#include "transport/tls_session.hpp"

namespace spillway::test {
namespace {
using namespace std::chrono_literals;

struct keeper {
  static task step(const batch& /*inputs*/) { return {}; }
  static task save() { return {}; }
  static void restore(const task& /*state*/) {}
};

/// A stage of each kind that the flow treats in its own way, on two nodes. None of them is run.
const plan& fuzzed_plan() {
  static const plan planned = [] {
    pipeline stages;
    const auto source = stages.add("source", "arrivals");
    const auto spread = stages.add("spread", "pass").from(source);
    const auto leader = stages.add<keeper>("leader").from(spread).replicas(2).batch(2);
    stages.add("follower", "pass").from(stages.add("requests", "arrivals")).follows(leader);
    stages.add<keeper>("keyed").from(spread).key("user").batch(2, 4, 1ms);
    stages.add<keeper>("gathering").from(spread).gather(spread).nodes({1});
    stages.add("ordered", "pass").from(spread).ordered().queue(2).nodes({0});
    stages.add("lossy", "pass").from(source).queue(1).when_full("drop_oldest");
    const auto actor = stages.add("actor", "pass").from(stages.add("prompts", "arrivals"));
    stages.add<keeper>("learner").from(stage_ref(actor).follows("learner").max_lag(1).asks("tool"));
    stages.add("tool", "pass");
    return make_plan(stages, {.cores = {4, 4}});
  }();
  return planned;
}

const transport::credentials fuzzed_run{.terms = {{"stages.source.uses", "arrivals"}}};

/// Does all that a node would with what it has been told, short of calling the stages.
void act_on(node_flow& flow, run_time now) {
  flow.ring(now);
  flow.exchange(now);
  for (stage_id id = 0; id < fuzzed_plan().stages.size(); ++id) {
    if (const auto call = flow.next(id, host_device_id, now)) {
      step_batch work;
      flow.begin(id, *call, now, work);
    }
  }
  std::ignore = flow.progress(now);
  flow.take_messages();
  flow.take_commits();
}

task sample_task() {
  task made(json{{"user", 7}, {"tags", {"a", 1.5, nullptr}}, {"raw", json::binary({1, 2})}});
  made.set_tensor("x", tensor::of(std::array<std::int16_t, 4>{1, 2, 3, 4}, {2, 2}));
  detail::task_access::set_lineage(
      made, std::make_shared<detail::lineage>(
                detail::lineage{.sender = detail::lasting_name("source"), .index = 1}));
  return made;
}

/// Every kind of flow message about the stage, whether or not it fits.
std::vector<flow_message> messages_about(stage_id id) {
  const planned_stage& stage = fuzzed_plan().stages[id];
  const task item = sample_task();
  task_envelope sent{.item = item, .bytes = 8, .epoch = 1};
  if (stage.gather) {
    sent.marks = {{id, 1, 5}};
  }
  if (stage.ordered) {
    sent.spans = {{id, 3, 4}};
  }
  node_snapshot snapshot{
      .commit_group = id, .skipped = {{id, "source.1", 1, "why"}}, .versions = {{{id, 0}, 1}}};
  for (stage_id member = 0; member < fuzzed_plan().stages.size(); ++member) {
    if (fuzzed_plan().stages[member].commit_group == id) {
      snapshot.stages.push_back({member});
    }
  }
  if (!snapshot.stages.empty()) {
    snapshot.stages.back().instances = {{"7", item, {{"timer", 1s}}, {item}}};
    snapshot.stages.back().add_key({"8", task().set_field("n", 1), {{"timer", 1s}}});
    snapshot.stages.back().open_records = {{"0.1", task(), {}, {item}}};
    snapshot.stages.back().published = {{0, {1, item}}};
  }
  using lag = flow_message::lag_notice::kind;
  return {{.publications = {{id, 0, 1, item}}, .receipts = {{id, 0}}},
          {.deliveries = {{id, true, {sent, sent}}},
           .credits = {{id, 0, 0, 2, {1ms, 1us}}},
           .drained = {id}},
          {.answers = {{{0, id, 0, 0, "", 1}, {{item}}}}},
          {.lag_notices = {{id, lag::has_version, 1}, {id, lag::gate_ended, 2}}},
          {.lag_notices = {{id, lag::credit, 3}}},
          {.spent_marks = {{id, 1, 5}}},
          {.gaps = {{id, 4, 5}}, .resume_requests = {{id, 0}}},
          {.replica_batches = {{id, 1, {sent}, {}, false, 1}},
           .round_counts = {{id, 1}},
           .last_rounds = {{id, 1}}},
          {.pauses = {{id, 1, {{0, 1, 2}}}}},
          {.epoch_orders = {{id, 1, epoch_order::kind::cut, 4ms},
                            {id, 1, epoch_order::kind::close, {}, false, id},
                            {id, 1, epoch_order::kind::save}}},
          {.epoch_reports =
               {{.commit_group = id, .epoch = 1, .stirred = true, .cutting = true, .quiet = 0}},
           .snapshots = {snapshot}}};
}

void append(fuzz_input& input, const transport::message& whole) {
  for (const gpu::buffer& piece : transport::split(whole)) {
    input.push_back(piece.size & 0xff);
    input.push_back(piece.size >> 8);
    const auto* const first = reinterpret_cast<const std::uint8_t*>(piece.data.get());
    input.insert(input.end(), first, first + piece.size);
  }
}

bool takes_no_offer(const transport::ucx_offer& /*theirs*/) { return false; }

/// All that a peer says in a handshake.
std::vector<transport::message> whole_handshake() {
  transport::handshake mirror(fuzzed_run, {"address"});
  std::vector said{mirror.greeting()};
  while (auto answer = mirror.hear(said.back(), takes_no_offer)) {
    said.push_back(*std::move(answer));
  }
  return said;
}

/// Bytes from a client without the token, which can reach nothing but this.
void feed_to_listener(std::span<const std::uint8_t> input) {
  transport::tls_session server(transport::tls_session::role::server, "the token", "fuzzing");
  try {
    server.receive(std::as_bytes(input), [](std::span<const std::byte>) { std::abort(); });
  } catch (const transport::tls_error&) {
    return;
  }
  if (server.is_established()) {
    std::abort();
  }
}

}  // namespace

fuzz_outcome feed_to_node(std::span<const std::uint8_t> input) {
  fuzz_outcome outcome;
  if (input.empty()) {
    return outcome;
  }
  if ((input.front() & 4) != 0) {
    feed_to_listener(input.subspan(1));
    return outcome;
  }
  const int rank = input.front() & 1;
  static const wire_codec codec(fuzzed_plan());
  static const restore_point afresh;
  node_flow flow(fuzzed_plan(), rank, &afresh);
  transport::assembler incoming;
  transport::handshake terms(fuzzed_run, {"address"});
  if ((input.front() & 2) == 0) {
    for (const transport::message& said : whole_handshake()) {
      terms.hear(said, takes_no_offer);
    }
  }
  run_time now{};
  for (input = input.subspan(1); input.size() > 2;) {
    const gpu::buffer piece =
        gpu::allocate_host(std::min<std::size_t>(input[0] | input[1] << 8, input.size() - 2));
    std::ranges::copy(std::as_bytes(input.subspan(2, piece.size)), piece.data.get());
    input = input.subspan(2 + piece.size);
    try {
      const std::optional<transport::message> whole = incoming.add(piece);
      if (!whole) {
        continue;
      }
      ++outcome.assembled;
      if (!terms.is_complete()) {
        terms.hear(*whole, takes_no_offer);
        continue;
      }
      peer_message said = codec.decode(*whole);
      ++outcome.decoded;
      if (auto* const news = std::get_if<flow_message>(&said)) {
        flow.receive(1 - rank, std::move(*news), now += 200ms);
        act_on(flow, now);
      }
      ++outcome.applied;
    } catch (const std::runtime_error&) {
      break;
    }
  }
  return outcome;
}

std::vector<fuzz_input> fuzz_seeds() {
  const wire_codec codec(fuzzed_plan());
  const std::size_t stages = fuzzed_plan().stages.size();
  std::vector<peer_message> messages{
      node_ready{},
      begin_run{},
      node_update{.progress = {.stages = std::vector<stage_progress>(stages), .waits = {"room"}}},
      node_failure{"why", true, {{1, "source.1", "why"}}},
      broken_link{1, "why"},
      heartbeat{1},
      transport::collective_piece{.group = 2, .to = 1, .call = "broadcast"}};
  for (stage_id id = 0; id < stages; ++id) {
    for (flow_message& each : messages_about(id)) {
      messages.emplace_back(std::move(each));
    }
  }

  std::vector<fuzz_input> seeds{{2}, {4}};
  transport::tls_session stranger(transport::tls_session::role::client, "a guess", "fuzzing");
  seeds.back().insert(seeds.back().end(), stranger.outgoing().begin(), stranger.outgoing().end());
  for (const transport::message& said : whole_handshake()) {
    append(seeds.front(), said);
  }
  append(seeds.front(), codec.encode(node_ready{}));
  for (const std::uint8_t rank : {0, 1}) {
    for (const peer_message& each : messages) {
      fuzz_input seed{rank};
      append(seed, codec.encode(each));
      if (feed_to_node(seed).applied == 1) {
        seeds.push_back(std::move(seed));
      }
    }
  }
  return seeds;
}

}  // namespace spillway::test
