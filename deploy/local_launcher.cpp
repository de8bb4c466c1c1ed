#include "deploy/local_launcher.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <random>

#include "deploy/node_main.hpp"
#include "deploy/node_process.hpp"
#include "deploy/signal_watch.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/observation/report.hpp"
#include "transport/credentials.hpp"

namespace spillway::deploy {
namespace {

using clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// For every node to exist and join the others. Stages start afterwards, and may take any time.
constexpr auto start_limit = 60s;
/// For the other nodes to end once one has.
constexpr auto end_limit = 30s;
/// For rank 0 to give its last figures after a node has died.
constexpr auto last_report_limit = 3s;
/// For the nodes of a failed run to flush their stages' files.
constexpr auto failed_exit_limit = 1s;
/// Before the user is told that the run waits for the stages' destructors.
constexpr auto quiet_exit_time = 5s;
/// `timeout`, and a terminal that hangs up, send one request twice.
constexpr auto signal_echo_time = 50ms;

class local_launcher {
 public:
  local_launcher(const plan& planned, const core_assignment& cores, const run_folder& folder,
                 launch_observer& observer)
      : plan_(planned),
        cores_(cores),
        folder_(folder),
        observer_(observer),
        report_(make_report(planned, {}, cores.distinct, run_status::running)) {}

  run_outcome run() {
    try {
      fork_nodes();
      while (std::ranges::any_of(nodes_, &member::alive)) {
        wait_for_news();
        for (const int number : signals_.take_interruptions()) {
          interrupt(number);
        }
        for (member& node : nodes_) {
          attend_to(node);
        }
        enforce_limits();
      }
    } catch (const std::exception& error) {
      stop(explain(error));
    }
    for (member& node : nodes_) {
      node.relay_output(observer_);
    }
    return conclude();
  }

 private:
  struct member : node_process {
    using node_process::node_process;
    std::optional<std::string> address;
    bool started = false;
    bool ended = false;
  };

  void fork_nodes() {
    std::random_device entropy;
    const std::uint64_t run_id = std::uniform_int_distribution<std::uint64_t>()(entropy);
    const std::string token = transport::make_secret();
    const pid_t launcher = getpid();
    const auto prepare = [this] {
      signals_.end();
      for (member& earlier : nodes_) {
        earlier.close_descriptors();
      }
    };
    for (int rank = 0; rank < plan_.nodes(); ++rank) {
      const node_settings settings{.rank = rank,
                                   .run_id = run_id,
                                   .token = token,
                                   .cores = cores_.by_rank[rank],
                                   .cores_in_run = cores_.distinct,
                                   .out = folder_.path()};
      nodes_.emplace_back(rank, folder_, prepare, [&](control_channel& channel) {
        node_main(plan_, settings, folder_, channel, launcher);
      });
    }
  }

  void wait_for_news() {
    std::vector<pollfd> descriptors{{.fd = signals_.readable(), .events = POLLIN}};
    for (const member& node : nodes_) {
      node.watch(descriptors);
    }
    const auto next = std::min({start_by_, end_by_, kill_at_, explain_wait_at_});
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(next - clock::now());
    poll(descriptors.data(), descriptors.size(),
         static_cast<int>(std::clamp<std::chrono::milliseconds>(left, 0ms, 1h).count()));
  }

  void attend_to(member& node) {
    // Reaped first, so that all that it said is read before its end is judged.
    const std::optional<node_process::ending> ending = node.reap();
    node.relay_output(observer_);
    for (control_note& note : node.channel().take_arrived()) {
      hear(node, std::move(note));
    }
    if (ending && !(node.ended && (ending->clean || has_failed_report()))) {
      lose(node, ending->how);
    }
  }

  void hear(member& node, control_note note) {
    switch (note.kind) {
      case control_kind::address:
        node.address = note.body.get<std::string>();
        introduce_nodes();
        break;
      case control_kind::started:
        node.started = true;
        if (std::ranges::all_of(nodes_, &member::started)) {
          start_by_ = no_limit;
        }
        break;
      case control_kind::ended:
        hear_end(node, std::move(note.body));
        break;
      case control_kind::progress:
        if (!nodes_.front().ended) {
          report_ = std::move(note.body);
          observer_.progress(report_);
        }
        break;
      case control_kind::notice:
        observer_.notice(node.rank(), note.body.get<std::string>());
        break;
      default:
        lose(node, "failed: " + note.body.get<std::string>());
    }
  }

  void introduce_nodes() {
    std::vector<std::string> addresses;
    for (const member& node : nodes_) {
      if (!node.address) {
        return;
      }
      addresses.push_back(*node.address);
    }
    for (member& node : nodes_) {
      node.channel().send(control_kind::addresses, addresses);
    }
    introduced_ = true;
    if (signal_ != 0) {
      nodes_.front().channel().send(control_kind::drain);
    }
  }

  void hear_end(member& node, json report) {
    node.ended = true;
    if (node.rank() == 0) {
      report_ = std::move(report);
    }
    if (has_failed_report()) {
      kill_within(failed_exit_limit);
    }
    if (std::ranges::all_of(nodes_, &member::ended)) {
      end_by_ = no_limit;
      explain_wait_at_ = clock::now() + quiet_exit_time;
    } else {
      end_by_ = std::min(end_by_, clock::now() + end_limit);
    }
  }

  /// `how` continues a sentence that begins with the node.
  void lose(member& node, const std::string& how) {
    if (failure_) {
      return;
    }
    // This says more than rank 0 can, which may have noticed the silence first.
    failure_ = fmt::format("node {} {}. Its log is {}", node.rank(), how,
                           folder_.log_file(node.rank()).string());
    member& coordinator = nodes_.front();
    if (node.rank() != 0 && coordinator.started && !coordinator.ended) {
      coordinator.channel().send(control_kind::lose, json::array({node.rank(), how}));
      kill_within(last_report_limit);
    } else {
      kill_within(coordinator.ended ? failed_exit_limit : 0s);
    }
  }

  void interrupt(int number) {
    if (signal_ == 0) {
      signal_ = number;
      signalled_at_ = clock::now();
      if (introduced_) {
        nodes_.front().channel().send(control_kind::drain);
      }
      observer_.notice({},
                       "draining: accepted tasks will complete. Interrupt again to stop at once.");
    } else if (clock::now() - signalled_at_ > signal_echo_time) {
      stopped_by_signal_ = true;
      stop("a second signal stopped the run before it had drained");
    }
  }

  void enforce_limits() {
    const clock::time_point now = clock::now();
    if (now >= kill_at_) {
      kill_nodes();
    } else if (now >= start_by_) {
      // Those that wait for its address are not to blame.
      auto late = std::ranges::find_if(
          nodes_, [&](const member& node) { return introduced_ ? !node.started : !node.address; });
      stop(fmt::format("node {} did not start within {} s", late->rank(), start_limit.count()));
    } else if (now >= end_by_) {
      stop(fmt::format("node {} did not end within {} s of another",
                       std::ranges::find(nodes_, false, &member::ended)->rank(),
                       end_limit.count()));
    } else if (now >= explain_wait_at_) {
      explain_wait_at_ = no_limit;
      observer_.notice({}, "every task is complete: waiting for the stages' destructors");
    }
  }

  void kill_within(clock::duration time) { kill_at_ = std::min(kill_at_, clock::now() + time); }

  void kill_nodes() {
    for (member& node : nodes_) {
      node.kill();
    }
  }

  void stop(const std::string& cause) {
    if (!failure_ && !has_failed_report()) {
      failure_ = cause;
    }
    kill_nodes();
  }

  [[nodiscard]] bool has_failed_report() const { return report_.at("status") == "failed"; }

  void mark_failed(const std::string& cause) {
    report_["status"] = "failed";
    report_["error"] = cause;
    report_.erase("bottleneck");
  }

  run_outcome conclude() {
    if (failure_) {
      mark_failed(*failure_);
    }
    try {
      folder_.write_report(report_);
    } catch (const std::exception& error) {
      mark_failed(has_failed_report()
                      ? fmt::format("{}\n{}", report_.value("error", ""), explain(error))
                      : explain(error));
    }
    observer_.concluded(report_, folder_.path());
    const bool interrupted = stopped_by_signal_ || report_.at("status") == "interrupted";
    return {std::move(report_), interrupted ? signal_ : 0};
  }

  static constexpr clock::time_point no_limit = clock::time_point::max();

  const plan& plan_;
  const core_assignment& cores_;
  const run_folder& folder_;
  launch_observer& observer_;
  signal_watch signals_;
  std::list<member> nodes_;

  /// The latest.
  json report_;
  /// A cause of failure that the launcher saw for itself.
  std::optional<std::string> failure_;
  /// The nodes have each other's addresses.
  bool introduced_ = false;
  int signal_ = 0;
  bool stopped_by_signal_ = false;
  clock::time_point signalled_at_;

  clock::time_point start_by_ = clock::now() + start_limit;
  clock::time_point end_by_ = no_limit;
  clock::time_point kill_at_ = no_limit;
  clock::time_point explain_wait_at_ = no_limit;
};

}  // namespace

run_outcome launch_locally(const plan& planned, const core_assignment& cores,
                           const run_folder& folder, launch_observer& observer) {
  return local_launcher(planned, cores, folder, observer).run();
}

}  // namespace spillway::deploy
