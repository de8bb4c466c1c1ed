#include "runtime/node/node.hpp"

#include <fmt/format.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>

#include <future>
#include <nlohmann/json.hpp>

#include "runtime/cluster/wire.hpp"
#include "runtime/cluster/wire_terms.hpp"
#include "runtime/node/actors.hpp"
#include "runtime/node/engine.hpp"

namespace spillway {

struct node::parts {
  parts(const plan& planned, node_settings own, node_observer watcher);
  parts(const parts&) = delete;
  parts& operator=(const parts&) = delete;
  ~parts();

  engine::listener engine_listener();
  void receive(int peer, const transport::message& incoming);
  void lose_link(int peer, std::string_view cause);

  node_settings settings;
  node_observer observer;
  spdlog::logger log;
  std::promise<json> report;
  std::unique_ptr<transport::messenger> messenger;
  wire_codec codec;
  engine work;
  node_actors actors;
  std::vector<std::future<void>> acknowledgements;
};

node::parts::parts(const plan& planned, node_settings own, node_observer watcher)
    : settings(std::move(own)),
      observer(std::move(watcher)),
      log("node", std::make_shared<spdlog::sinks::basic_file_sink_mt>(
                      settings.out / "nodes" / fmt::format("{}.log", settings.rank))),
      messenger(planned.nodes() > 1
                    ? std::make_unique<transport::messenger>(
                          settings.rank, transport::credentials{.run_id = settings.run_id,
                                                                .token = settings.token,
                                                                .terms = wire_terms(planned)})
                    : nullptr),
      codec(planned, messenger && messenger->reads_gpu_memory()),
      work(planned, settings, engine_listener()),
      actors(planned, settings, work,
             {.send =
                  [this](int peer, const peer_message& outgoing) {
                    messenger->send(peer, codec.encode(outgoing, peer));
                  },
              .progress = observer.progress,
              .ended = [this](json final_report) { report.set_value(std::move(final_report)); }}) {
  log.set_pattern("%Y-%m-%d %H:%M:%S.%e %v");
  log.flush_on(spdlog::level::info);
  log.info("node {} of {} runs \"{}\" on cores {}", settings.rank, planned.nodes(), planned.name,
           fmt::join(settings.cores, ", "));
}

// The actors go first, so the engine and the messenger must have stopped calling them.
node::parts::~parts() {
  work.halt();
  if (messenger) {
    messenger->close({});
  }
}

engine::listener node::parts::engine_listener() {
  return {.send = [this](int peer, flow_message message) { actors.send(peer, std::move(message)); },
          .became_active = [this] { actors.engine_became_active(); },
          .ended = [this](const auto& failure) { actors.engine_ended(failure); },
          .commit =
              [this](const commit& whole) {
                acknowledgements.push_back(std::async(
                    std::launch::async, [this, part = whole.part] { work.committed(part); }));
              },
          .notify =
              [this](const std::string& line) {
                log.info("{}", line);
                if (observer.notice) {
                  observer.notice(line);
                }
              },
          .send_piece =
              [this](int peer, const transport::collective_piece& piece) {
                transport::message outgoing = codec.encode(piece);
                outgoing.lends = piece.lends;
                outgoing.fills = piece.fills;
                messenger->send(peer, std::move(outgoing));
              }};
}

void node::parts::receive(int peer, const transport::message& incoming) {
  try {
    peer_message message = codec.decode(incoming, &work.memory());
    if (auto* flow = std::get_if<flow_message>(&message)) {
      work.receive(peer, std::move(*flow));
    } else if (auto* piece = std::get_if<transport::collective_piece>(&message)) {
      work.receive(std::move(*piece));
    } else {
      actors.receive(peer, std::get<control_message>(std::move(message)));
    }
  } catch (const std::exception& error) {
    lose_link(peer, error.what());
  }
}

void node::parts::lose_link(int peer, std::string_view cause) {
  log.info("the link to node {} is lost: {}", peer, cause);
  actors.link_failed(
      peer, fmt::format("node {} lost its link to node {}: {}", settings.rank, peer, cause));
}

node::node(const plan& planned, node_settings settings, node_observer observer)
    : parts_(std::make_unique<parts>(planned, std::move(settings), std::move(observer))) {}

node::~node() = default;

std::string node::address() const { return parts_->messenger ? parts_->messenger->address() : ""; }

void node::start(const std::vector<std::string>& addresses) {
  parts& own = *parts_;
  if (own.messenger) {
    own.messenger->connect(
        addresses,
        {.received = [&own](int peer,
                            const transport::message& incoming) { own.receive(peer, incoming); },
         .lost = [&own](int peer, const std::string& cause) { own.lose_link(peer, cause); }});
  }
  own.actors.join();
}

void node::drain() { parts_->actors.drain(); }

void node::lose(int rank, const std::string& cause) { parts_->actors.lose(rank, cause); }

json node::wait() {
  json report = parts_->report.get_future().get();
  parts_->log.info("the run has ended{}",
                   report.contains("error") ? ": " + report["error"].get<std::string>() : "");
  if (parts_->messenger) {
    parts_->messenger->close(std::chrono::seconds(1));
  }
  return report;
}

}  // namespace spillway
