#include "runtime/cluster/wire.hpp"

#include "transport/schemas/capnp_prelude.hpp"

#include <capnp/message.h>
#include <capnp/serialize.h>
#include <fmt/format.h>
#include <kj/io.h>
#include <schemas/peer_message.capnp.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/cluster/gpu_passage.hpp"
#include "runtime/cluster/wire_fields.hpp"
#include "runtime/data/lineage.hpp"
#include "runtime/data/tensor_body.hpp"

// Each type has one `write` and one `read`, with a line for each of its members.
namespace spillway {
namespace {

using detail::task_access;
using detail::tensor_access;
using name_list = std::vector<const std::string*>;
using named_tensor = std::pair<std::string, tensor>;

capnp::Text::Reader text(const std::string& from) { return {from.c_str(), from.size()}; }

class encoder {
 public:
  encoder(const plan& planned, std::optional<int> peer, bool links_read_gpus,
          const name_list& names, std::vector<gpu::buffer>& buffers)
      : plan_(planned),
        peer_(peer),
        leaves_on_gpu_(peer && links_read_gpus),
        names_(names),
        buffers_(buffers) {}

  void write(schema::PeerMessage::Builder to, const flow_message& from) {
    auto flow = to.initFlow();
    write_all(flow.initPublications(from.publications.size()), from.publications);
    write_all(flow.initReceipts(from.receipts.size()), from.receipts);
    write_all(flow.initDeliveries(from.deliveries.size()), from.deliveries);
    write_all(flow.initSpentMarks(from.spent_marks.size()), from.spent_marks);
    write_all(flow.initCredits(from.credits.size()), from.credits);
    write_all(flow.initDrained(from.drained.size()), from.drained);
    write_all(flow.initHands(from.hands.size()), from.hands);
    write_all(flow.initRoundsPlayed(from.rounds_played.size()), from.rounds_played);
    write_all(flow.initGaps(from.gaps.size()), from.gaps);
    write_all(flow.initPauses(from.pauses.size()), from.pauses);
    write_all(flow.initPleas(from.pleas.size()), from.pleas);
    write_all(flow.initEpochOrders(from.epoch_orders.size()), from.epoch_orders);
    write_all(flow.initPartReports(from.part_reports.size()), from.part_reports);
    write_all(flow.initSnapshots(from.snapshots.size()), from.snapshots);
  }

  void write(schema::PeerMessage::Builder to, const transport::collective_piece& from) {
    auto piece = to.initCollectivePiece();
    piece.setGroup(from.group);
    piece.setFrom(from.from);
    piece.setTo(from.to);
    piece.setTurn(from.turn);
    piece.setCall(text(from.call));
    buffers_.push_back(from.data);
  }

  template <class... Kinds>
  void write(schema::PeerMessage::Builder to, const std::variant<Kinds...>& from) {
    std::visit([&](const auto& kind) { this->write(to, kind); }, from);
  }

 private:
  template <class List, class Range>
  void write_all(List to, const Range& from) {
    for (unsigned position = 0; const auto& element : from) {
      if constexpr (std::is_integral_v<typename Range::value_type>) {
        to.set(position++, element);
      } else if constexpr (std::is_same_v<typename Range::value_type, std::string>) {
        to.set(position++, text(element));
      } else {
        write(to[position++], element);
      }
    }
  }

  void write(schema::PeerMessage::Builder to, node_ready) { to.setNodeReady(); }
  void write(schema::PeerMessage::Builder to, drain_run) { to.setDrainRun(); }
  void write(schema::PeerMessage::Builder to, end_run) { to.setEndRun(); }
  void write(schema::PeerMessage::Builder to, const begin_run& from) {
    to.setBeginRun(duration(from.origin.time_since_epoch()).count());
  }
  void write(schema::PeerMessage::Builder to, const node_failure& from) {
    auto failure = to.initNodeFailure();
    failure.setCause(text(from.cause));
    failure.setMendable(from.mendable);
    write_all(failure.initStrikes(from.strikes.size()), from.strikes);
  }
  void write(schema::Strike::Builder to, const strike& from) {
    to.setStage(from.stage);
    to.setTaskId(text(from.task_id));
    to.setCause(text(from.cause));
    to.setInCompany(from.in_company);
  }
  void write(schema::PeerMessage::Builder to, const broken_link& from) {
    auto link = to.initBrokenLink();
    link.setPeer(from.peer);
    link.setCause(text(from.cause));
  }
  void write(schema::PeerMessage::Builder to, heartbeat from) {
    to.setHeartbeat(from.bytes_following);
  }
  void write(schema::PeerMessage::Builder to, const node_update& from) {
    auto update = to.initNodeUpdate();
    write(update.initProgress(), from.progress);
    update.setLast(from.last);
  }

  void write(schema::NodeProgress::Builder to, const node_progress& from) {
    write_all(to.initStages(from.stages.size()), from.stages);
    to.setFirstTask(from.first_task.count());
    to.setLastTask(from.last_task.count());
    to.setEnergyJoules(from.energy_joules);
    to.setFinished(from.finished);
    to.setAtRest(from.at_rest);
    to.setUnderWay(from.under_way);
    to.setMessagesSent(from.messages_sent);
    to.setMessagesReceived(from.messages_received);
    write_all(to.initWaits(from.waits.size()), from.waits);
  }

  void write(schema::StageProgress::Builder to, const stage_progress& from) {
    to.setCompleted(from.completed);
    to.setFailed(from.failed);
    to.setRetried(from.retried);
    to.setEmitted(from.emitted);
    to.setSpilled(from.spilled);
    to.setDropped(from.dropped);
    to.setLate(from.late);
    to.setQueued(from.queued);
    to.setBusy(from.busy.count());
    to.setBorrowed(from.borrowed.count());
    to.setOverflowed(from.overflowed.count());
    to.setOccupied(from.occupied.count());
    write_all(to.initLatency(from.latency.buckets.size()), from.latency.buckets);
  }

  void write(schema::Publication::Builder to, const flow_message::publication& from) {
    to.setStage(from.stage);
    to.setOutput(from.output);
    to.setVersion(from.version);
    if (peer_) {
      readers_ = plan_.stages[from.stage].outputs[from.output].followers;
    }
    write(to.initValue(), from.value);
  }

  void write(schema::PublicationReceipt::Builder to,
             const flow_message::publication_receipt& from) {
    to.setStage(from.stage);
    to.setOutput(from.output);
  }

  void write(schema::Delivery::Builder to, const flow_message::delivery& from) {
    to.setStage(from.stage);
    to.setSpilled(from.spilled);
    readers_ = {&from.stage, 1};
    write_all(to.initParcels(from.parcels.size()), from.parcels);
  }

  void write(schema::Credit::Builder to, const flow_message::credit& from) {
    to.setStage(from.stage);
    to.setTasks(from.tasks);
    to.setBytes(from.bytes);
    to.setBacklog(from.backlog);
    to.setTaskCost(from.task_cost.count());
  }

  void write(schema::Hand::Builder to, const flow_message::hand& from) {
    to.setStage(from.stage);
    to.setReplica(from.replica);
    write_all(to.initParcels(from.parcels.size()), from.parcels);
    write_all(to.initLeaders(from.leaders.size()), from.leaders);
    to.setLast(from.last);
    to.setEpoch(from.epoch);
  }

  void write(schema::VersionedTask::Builder to, const versioned_task& from) {
    to.setVersion(from.version);
    write(to.initValue(), from.value);
  }

  void write(schema::RoundsPlayed::Builder to, const flow_message::played& from) {
    to.setStage(from.stage);
    to.setRounds(from.rounds);
  }

  void write(schema::Parcel::Builder to, const parcel& from) {
    write(to.initItem(), from.item);
    to.setBytes(from.bytes);
    write_all(to.initMarks(from.marks.size()), from.marks);
    write_all(to.initSpans(from.spans.size()), from.spans);
    to.setEpoch(from.epoch);
  }

  void write(schema::OrderSpan::Builder to, const order_span& from) {
    to.setOrderer(from.orderer);
    to.setFrom(from.from);
    to.setTo(from.to);
  }

  void write(schema::OrderFront::Builder to, const order_front& from) {
    to.setSource(from.source);
    to.setIndex(from.index);
    to.setJoint(from.joint);
  }

  void write(schema::OrderPause::Builder to, const flow_message::order_pause& from) {
    to.setOrderer(from.orderer);
    to.setNumber(from.number);
    write_all(to.initFronts(from.fronts.size()), from.fronts);
  }

  void write(schema::OrderPlea::Builder to, const flow_message::order_plea& from) {
    to.setOrderer(from.orderer);
    to.setPause(from.pause);
  }

  void write(schema::EpochOrder::Builder to, const epoch_order& from) {
    to.setPart(from.part);
    to.setEpoch(from.epoch);
    to.setWhat(static_cast<std::uint8_t>(from.what));
    to.setRoom(from.room);
    to.setLast(from.last);
  }

  void write(schema::PartReport::Builder to, const part_report& from) {
    to.setPart(from.part);
    to.setEpoch(from.epoch);
    to.setStirred(from.stirred);
    to.setFinished(from.finished);

    to.setRoom(from.room);
    to.setQuiet(from.quiet.has_value());
    to.setBalance(from.quiet.value_or(0));
    to.setSpoilt(from.spoilt);
    to.setActive(from.active);
    to.setAwaitsOutside(from.awaits_outside);
    to.setObstructed(from.obstructed);
    to.setSourcePaused(from.source_paused);
  }

  void write(schema::PartSnapshot::Builder to, const part_snapshot& from) {
    readers_ = {};
    to.setPart(from.part);
    write_all(to.initStages(from.stages.size()), from.stages);
    write_all(to.initSkipped(from.skipped.size()), from.skipped);
    write_all(to.initVersions(from.versions.size()), from.versions);
  }

  void write(schema::SavedStage::Builder to, const saved_stage& from) {
    to.setStage(from.stage);
    to.setFinished(from.finished);
    to.setPosition(from.position);
    to.setCompleted(from.counts.completed);
    to.setEmitted(from.counts.emitted);
    to.setFailed(from.counts.failed);
    to.setDropped(from.counts.dropped);
    write_all(to.initInstances(from.instances.size()), from.instances);
    write_all(to.initPublished(from.published.size()), from.published);
  }

  void write(schema::SavedInstance::Builder to, const saved_instance& from) {
    to.setName(text(from.name));
    if (from.state) {
      write(to.initState(), *from.state);
    }
    write_all(to.initTimers(from.timers.size()), from.timers);
    write_all(to.initWaiting(from.waiting.size()), from.waiting);
  }

  void write(schema::Timer::Builder to, const std::pair<const std::string, run_time>& from) {
    to.setName(text(from.first));
    to.setDue(from.second.count());
  }

  void write(schema::SavedOutput::Builder to,
             const std::pair<const std::size_t, versioned_task>& from) {
    to.setOutput(from.first);
    write(to.initLatest(), from.second);
  }

  void write(schema::SkippedTask::Builder to, const skipped_task& from) {
    to.setStage(from.stage);
    to.setId(text(from.id));
    to.setIndex(from.index);
    to.setCause(text(from.cause));
  }

  void write(schema::VersionMark::Builder to, const version_marks::value_type& from) {
    to.setStage(from.first.first);
    to.setOutput(from.first.second);
    to.setVersion(from.second);
  }

  void write(schema::GroupMark::Builder to, const group_mark& from) {
    to.setGatherer(from.gatherer);
    to.setGroup(from.group);
    to.setToken(from.token);
  }

  void write(schema::Task::Builder to, const task& from) {
    if (const auto& lineage = task_access::lineage_of(from)) {
      to.setId(text(from.id()));
      to.setSender(stage_named(lineage->sender));
      to.setIndex(lineage->index);

      to.setDue(lineage->due.count());
    }
    if (task_access::has_fields(from)) {
      const std::vector<std::uint8_t> packed = pack_fields(from);
      if (packed.size() > max_fields_bytes) {
        throw std::runtime_error(fmt::format(
            "task {} has {} bytes of fields, and at most {} can move between nodes. Put large data "
            "in a tensor.",
            from.id(), packed.size(), max_fields_bytes));
      }
      to.setFields({packed.data(), packed.size()});
    }
    write_all(to.initTensors(from.tensors().size()), from.tensors());
  }

  void write(schema::Tensor::Builder to, const named_tensor& from) {
    const auto& [name, value] = from;
    to.setName(text(name));
    to.setType(static_cast<std::uint8_t>(value.type()));
    write_all(to.initShape(value.shape().size()), value.shape());
    if (const auto passage = peer_ ? open_passage(value, plan_, readers_, *peer_) : std::nullopt) {
      write(to.initPassage(), *passage);
    } else {
      to.setBuffer(buffers_.size());
      const auto in_place = leaves_on_gpu_ ? elements_on_gpu(value) : std::nullopt;
      buffers_.push_back(in_place ? *in_place : tensor_access::packed(value));
    }
  }

  void write(schema::GpuPassage::Builder to, const gpu_passage& from) {
    to.setStage(from.stage);
    to.setDevice(from.device);
    to.setTicket(kj::arrayPtr(from.ticket.data(), from.ticket.size()).asBytes());
  }

  stage_id stage_named(const std::string* name) const {
    const auto found = std::ranges::find_if(
        names_, [&](const std::string* known) { return known == name || *known == *name; });
    if (found == names_.end()) {
      throw std::runtime_error(fmt::format("a task's sender \"{}\" is not in the plan", *name));
    }
    return found - names_.begin();
  }

  /// Cap'n Proto's lists end just short of 512 MiB.
  static constexpr std::size_t max_fields_bytes = std::size_t{500} << 20;

  const plan& plan_;
  std::optional<int> peer_;
  bool leaves_on_gpu_;
  const name_list& names_;
  std::vector<gpu::buffer>& buffers_;
  /// The stages that the task being written is for.
  std::span<const stage_id> readers_;
};

class decoder {
 public:
  decoder(const plan& planned, const name_list& names, const std::vector<gpu::buffer>& buffers,
          node_memory* memory)
      : plan_(planned), names_(names), buffers_(buffers), memory_(memory) {}

  [[nodiscard]] peer_message read(schema::PeerMessage::Reader from) const {
    switch (from.which()) {
      case schema::PeerMessage::FLOW:
        return read(from.getFlow());
      case schema::PeerMessage::NODE_READY:
        return node_ready{};
      case schema::PeerMessage::BEGIN_RUN:
        return begin_run{std::chrono::system_clock::time_point(duration(from.getBeginRun()))};
      case schema::PeerMessage::NODE_UPDATE:
        return node_update{.progress = read(from.getNodeUpdate().getProgress()),
                           .last = from.getNodeUpdate().getLast()};
      case schema::PeerMessage::NODE_FAILURE:
        return read(from.getNodeFailure());
      case schema::PeerMessage::BROKEN_LINK:
        return read(from.getBrokenLink());
      case schema::PeerMessage::HEARTBEAT:
        return heartbeat{from.getHeartbeat()};
      case schema::PeerMessage::DRAIN_RUN:
        return drain_run{};
      case schema::PeerMessage::END_RUN:
        return end_run{};
      case schema::PeerMessage::COLLECTIVE_PIECE:
        return read(from.getCollectivePiece());
    }
    throw std::runtime_error("it is of an unknown kind");
  }

 private:
  template <class T, class List>
  [[nodiscard]] std::vector<T> read_all(List from) const {
    std::vector<T> all;
    all.reserve(from.size());
    for (const auto element : from) {
      if constexpr (std::is_integral_v<T>) {
        all.push_back(element);
      } else {
        all.push_back(read(element));
      }
    }
    return all;
  }

  [[nodiscard]] stage_id stage(stage_id given) const {
    if (given >= plan_.stages.size()) {
      throw std::runtime_error(fmt::format("the plan has no stage {}", given));
    }
    return given;
  }

  [[nodiscard]] std::size_t output(stage_id of, std::size_t given) const {
    if (const planned_stage& owner = plan_.stages[stage(of)]; given >= owner.outputs.size()) {
      throw std::runtime_error(fmt::format("stage \"{}\" has no output {}", owner.name, given));
    }
    return given;
  }

  [[nodiscard]] int replica(stage_id of, std::uint32_t given) const {
    if (const planned_stage& owner = plan_.stages[stage(of)]; given >= owner.replicas) {
      throw std::runtime_error(fmt::format("stage \"{}\" has no replica {}", owner.name, given));
    }
    return static_cast<int>(given);
  }

  /// For a time that others are added to, which must not overflow.
  static duration bounded(std::int64_t nanoseconds) {
    constexpr std::int64_t decades = std::int64_t{1} << 60;
    if (nanoseconds < -decades || nanoseconds > decades) {
      throw std::runtime_error("a time is out of range");
    }
    return duration(nanoseconds);
  }

  static std::string read(capnp::Text::Reader from) { return {from.begin(), from.size()}; }

  [[nodiscard]] node_failure read(schema::NodeFailure::Reader from) const {
    return {.cause = read(from.getCause()),
            .mendable = from.getMendable(),
            .strikes = read_all<strike>(from.getStrikes())};
  }

  [[nodiscard]] strike read(schema::Strike::Reader from) const {
    return {.stage = stage(from.getStage()),
            .task_id = read(from.getTaskId()),
            .cause = read(from.getCause()),
            .in_company = from.getInCompany()};
  }

  [[nodiscard]] broken_link read(schema::BrokenLink::Reader from) const {
    if (from.getPeer() >= plan_.cluster.cores.size()) {
      throw std::runtime_error(fmt::format("the run has no node {}", from.getPeer()));
    }
    return {.peer = static_cast<int>(from.getPeer()), .cause = read(from.getCause())};
  }

  [[nodiscard]] node_progress read(schema::NodeProgress::Reader from) const {
    if (const auto count = from.getStages().size(); count != 0 && count != plan_.stages.size()) {
      throw std::runtime_error(
          fmt::format("it tells of {} stages, and the plan has {}", count, plan_.stages.size()));
    }
    return {.stages = read_all<stage_progress>(from.getStages()),
            .first_task = run_time(from.getFirstTask()),
            .last_task = run_time(from.getLastTask()),
            .energy_joules = from.getEnergyJoules(),
            .finished = from.getFinished(),
            .at_rest = from.getAtRest(),
            .under_way = from.getUnderWay(),
            .messages_sent = from.getMessagesSent(),
            .messages_received = from.getMessagesReceived(),
            .waits = read_all<std::string>(from.getWaits())};
  }

  [[nodiscard]] stage_progress read(schema::StageProgress::Reader from) const {
    return {.completed = from.getCompleted(),
            .failed = from.getFailed(),
            .retried = from.getRetried(),
            .emitted = from.getEmitted(),
            .spilled = from.getSpilled(),
            .dropped = from.getDropped(),
            .late = from.getLate(),
            .queued = from.getQueued(),
            .busy = bounded(from.getBusy()),
            .borrowed = bounded(from.getBorrowed()),
            .overflowed = bounded(from.getOverflowed()),
            .occupied = bounded(from.getOccupied()),
            .latency = {read_all<std::uint64_t>(from.getLatency())}};
  }

  [[nodiscard]] flow_message read(schema::FlowMessage::Reader from) const {
    flow_message flow{.publications = read_all<flow_message::publication>(from.getPublications()),
                      .receipts = read_all<flow_message::publication_receipt>(from.getReceipts()),
                      .deliveries = read_all<flow_message::delivery>(from.getDeliveries()),
                      .spent_marks = read_all<group_mark>(from.getSpentMarks()),
                      .gaps = read_all<order_span>(from.getGaps()),
                      .credits = read_all<flow_message::credit>(from.getCredits()),
                      .hands = read_all<flow_message::hand>(from.getHands()),
                      .rounds_played = read_all<flow_message::played>(from.getRoundsPlayed()),
                      .pauses = read_all<flow_message::order_pause>(from.getPauses()),
                      .pleas = read_all<flow_message::order_plea>(from.getPleas()),
                      .epoch_orders = read_all<epoch_order>(from.getEpochOrders()),
                      .part_reports = read_all<part_report>(from.getPartReports()),
                      .snapshots = read_all<part_snapshot>(from.getSnapshots())};
    for (const stage_id drained : from.getDrained()) {
      flow.drained.push_back(stage(drained));
    }
    return flow;
  }

  [[nodiscard]] flow_message::publication read(schema::Publication::Reader from) const {
    return {.stage = stage(from.getStage()),
            .output = output(from.getStage(), from.getOutput()),
            .version = from.getVersion(),
            .value = read(from.getValue())};
  }

  [[nodiscard]] flow_message::publication_receipt read(
      schema::PublicationReceipt::Reader from) const {
    return {.stage = stage(from.getStage()), .output = output(from.getStage(), from.getOutput())};
  }

  [[nodiscard]] flow_message::delivery read(schema::Delivery::Reader from) const {
    return {.stage = stage(from.getStage()),
            .spilled = from.getSpilled(),
            .parcels = read_all<parcel>(from.getParcels())};
  }

  [[nodiscard]] flow_message::credit read(schema::Credit::Reader from) const {
    return {.stage = stage(from.getStage()),
            .tasks = from.getTasks(),
            .bytes = from.getBytes(),
            .backlog = from.getBacklog(),
            .task_cost = bounded(from.getTaskCost())};
  }

  [[nodiscard]] flow_message::hand read(schema::Hand::Reader from) const {
    return {.stage = stage(from.getStage()),
            .replica = from.getReplica(),
            .parcels = read_all<parcel>(from.getParcels()),
            .leaders = read_all<versioned_task>(from.getLeaders()),
            .last = from.getLast(),
            .epoch = from.getEpoch()};
  }

  [[nodiscard]] versioned_task read(schema::VersionedTask::Reader from) const {
    return {.version = from.getVersion(), .value = read(from.getValue())};
  }

  [[nodiscard]] flow_message::played read(schema::RoundsPlayed::Reader from) const {
    return {.stage = stage(from.getStage()), .rounds = from.getRounds()};
  }

  [[nodiscard]] transport::collective_piece read(schema::CollectivePiece::Reader from) const {
    if (buffers_.size() != 1) {
      throw std::runtime_error("a collective's data is missing");
    }
    return {.group = stage(from.getGroup()),
            .from = replica(from.getGroup(), from.getFrom()),
            .to = replica(from.getGroup(), from.getTo()),
            .turn = from.getTurn(),
            .call = read(from.getCall()),
            .data = buffers_.front()};
  }

  [[nodiscard]] parcel read(schema::Parcel::Reader from) const {
    return {.item = read(from.getItem()),
            .bytes = from.getBytes(),
            .marks = read_all<group_mark>(from.getMarks()),
            .spans = read_all<order_span>(from.getSpans()),
            .epoch = from.getEpoch()};
  }

  [[nodiscard]] order_span read(schema::OrderSpan::Reader from) const {
    return {.orderer = stage(from.getOrderer()), .from = from.getFrom(), .to = from.getTo()};
  }

  [[nodiscard]] order_front read(schema::OrderFront::Reader from) const {
    return {.source = stage(from.getSource()), .index = from.getIndex(), .joint = from.getJoint()};
  }

  [[nodiscard]] flow_message::order_pause read(schema::OrderPause::Reader from) const {
    return {.orderer = stage(from.getOrderer()),
            .number = from.getNumber(),
            .fronts = read_all<order_front>(from.getFronts())};
  }

  [[nodiscard]] flow_message::order_plea read(schema::OrderPlea::Reader from) const {
    return {.orderer = stage(from.getOrderer()), .pause = from.getPause()};
  }

  [[nodiscard]] epoch_order read(schema::EpochOrder::Reader from) const {
    if (from.getWhat() > static_cast<std::uint8_t>(epoch_order::kind::abandon)) {
      throw std::runtime_error("an order about an epoch is of an unknown kind");
    }
    return {.part = stage(from.getPart()),
            .epoch = from.getEpoch(),
            .what = static_cast<epoch_order::kind>(from.getWhat()),
            .room = from.getRoom(),
            .last = from.getLast()};
  }

  [[nodiscard]] part_report read(schema::PartReport::Reader from) const {
    return {.part = stage(from.getPart()),
            .epoch = from.getEpoch(),
            .stirred = from.getStirred(),
            .finished = from.getFinished(),
            .room = from.getRoom(),
            .quiet = from.getQuiet() ? std::optional(from.getBalance()) : std::nullopt,
            .spoilt = from.getSpoilt(),
            .active = from.getActive(),
            .awaits_outside = from.getAwaitsOutside(),
            .obstructed = from.getObstructed(),
            .source_paused = from.getSourcePaused()};
  }

  [[nodiscard]] part_snapshot read(schema::PartSnapshot::Reader from) const {
    part_snapshot snapshot{.part = stage(from.getPart()),
                           .stages = read_all<saved_stage>(from.getStages()),
                           .skipped = read_all<skipped_task>(from.getSkipped())};
    for (const auto mark : from.getVersions()) {
      snapshot.versions[{mark.getStage(), output(mark.getStage(), mark.getOutput())}] =
          mark.getVersion();
    }
    return snapshot;
  }

  [[nodiscard]] saved_stage read(schema::SavedStage::Reader from) const {
    saved_stage saved{
        .stage = stage(from.getStage()),
        .finished = from.getFinished(),
        .position = from.getPosition(),
        .instances = read_all<saved_instance>(from.getInstances()),
        .counts = {from.getCompleted(), from.getEmitted(), from.getFailed(), from.getDropped()}};
    for (const auto published : from.getPublished()) {
      saved.published[output(saved.stage, published.getOutput())] = read(published.getLatest());
    }
    return saved;
  }

  [[nodiscard]] saved_instance read(schema::SavedInstance::Reader from) const {
    saved_instance saved{
        .name = read(from.getName()),
        .state = from.hasState() ? std::optional(read(from.getState())) : std::nullopt,
        .waiting = read_all<task>(from.getWaiting())};
    for (const auto timer : from.getTimers()) {
      saved.timers[read(timer.getName())] = run_time(timer.getDue());
    }
    return saved;
  }

  [[nodiscard]] skipped_task read(schema::SkippedTask::Reader from) const {
    return {.stage = stage(from.getStage()),
            .id = read(from.getId()),
            .index = from.getIndex(),
            .cause = read(from.getCause())};
  }

  [[nodiscard]] group_mark read(schema::GroupMark::Reader from) const {
    return {
        .gatherer = stage(from.getGatherer()), .group = from.getGroup(), .token = from.getToken()};
  }

  [[nodiscard]] task read(schema::Task::Reader from) const {
    const auto fields = from.getFields();
    task item = fields.size() == 0 ? task() : unpack_fields({fields.begin(), fields.size()});
    if (std::string id = read(from.getId()); !id.empty()) {
      task_access::set_lineage(item, std::make_shared<const detail::lineage>(
                                         detail::lineage{.sender = names_[stage(from.getSender())],
                                                         .spelt_id = std::move(id),
                                                         .index = from.getIndex(),
                                                         .due = bounded(from.getDue())}));
    }
    for (const auto entry : from.getTensors()) {
      item.set_tensor(read(entry.getName()), read(entry));
    }
    return item;
  }

  [[nodiscard]] gpu_passage read(schema::GpuPassage::Reader from) const {
    const auto ticket = from.getTicket().asChars();
    return {.stage = stage(from.getStage()),
            .device = from.getDevice(),
            .ticket = {ticket.begin(), ticket.size()}};
  }

  [[nodiscard]] tensor read(schema::Tensor::Reader from) const {
    const auto type = static_cast<dtype>(from.getType());
    const auto shape = read_all<std::int64_t>(from.getShape());
    if (from.hasPassage() && memory_ != nullptr) {
      return take_from_passage(read(from.getPassage()), type, shape, *memory_);
    }
    if (from.hasPassage() || from.getBuffer() >= buffers_.size()) {
      throw std::runtime_error("a tensor's elements are missing");
    }
    return tensor_access::unpack(type, shape, buffers_[from.getBuffer()]);
  }

  const plan& plan_;
  const name_list& names_;
  const std::vector<gpu::buffer>& buffers_;
  node_memory* memory_;
};

[[noreturn]] void refuse(const char* cause) {
  throw std::runtime_error(fmt::format("a message from another node cannot be read: {}", cause));
}

}  // namespace

wire_codec::wire_codec(const plan& planned, bool links_read_gpus)
    : plan_(planned), links_read_gpus_(links_read_gpus) {
  for (const planned_stage& stage : planned.stages) {
    names_.push_back(detail::lasting_name(stage.name));
  }
}

transport::message wire_codec::encode(const peer_message& outgoing, std::optional<int> peer) const {
  transport::message encoded;
  capnp::MallocMessageBuilder builder;
  encoder(plan_, peer, links_read_gpus_, names_, encoded.buffers)
      .write(builder.initRoot<schema::PeerMessage>(), outgoing);
  encoded.header.resize(capnp::computeSerializedSizeInWords(builder));
  kj::ArrayOutputStream stream(
      kj::arrayPtr(encoded.header.data(), encoded.header.size()).asBytes());
  capnp::writeMessage(stream, builder);
  return encoded;
}

peer_message wire_codec::decode(const transport::message& incoming, node_memory* memory) const {
  if (incoming.header.empty()) {
    refuse("it has no header");
  }
  try {
    // Nothing is read more than twice, so a header that unfolds into more than this is damaged.
    const capnp::ReaderOptions limits{.traversalLimitInWords = 4 * incoming.header.size()};
    capnp::FlatArrayMessageReader reader(
        {reinterpret_cast<const capnp::word*>(incoming.header.data()), incoming.header.size()},
        limits);
    return decoder(plan_, names_, incoming.buffers, memory)
        .read(reader.getRoot<schema::PeerMessage>());
  } catch (const kj::Exception& error) {
    refuse(error.getDescription().cStr());
  } catch (const std::exception& error) {
    refuse(error.what());
  }
}

}  // namespace spillway
