#include "deploy/node_main.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <thread>

#include "deploy/setback_note.hpp"
#include "deploy/share_change.hpp"
#include "deploy/stage_tags.hpp"
#include "deploy/steps_note.hpp"
#include "gpu/host/thread_tuning.hpp"
#include "runtime/cluster/silence_watch.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::deploy {
namespace {

/// For the signal handler.
const char* own_pid_file = nullptr;
pid_t launcher_pid = 0;
std::atomic<bool> is_asked_to_leave = false;

/// Without the launcher, nobody else would end the processes that stages have started.
[[noreturn]] void end_process_group() {
  unlink(own_pid_file);
  kill(0, SIGKILL);
  _exit(1);
}

void end_if_orphaned(int /*signal*/ = 0) {
  if (getppid() != launcher_pid) {
    end_process_group();
  }
}

/// SIGCONT is the one signal that a node can act on even if it has been stopped.
void die_with(pid_t launcher) {
  launcher_pid = launcher;
  std::signal(SIGCONT, end_if_orphaned);
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  end_if_orphaned();
}

/// Slurm and systemd signal every process of a job, and a node that died of it could not drain.
void leave_on_request() {
  std::signal(SIGTERM, [](int) { is_asked_to_leave = true; });
  std::signal(SIGUSR1, [](int) {});
}

/// For the libraries and programs that stages start. What the user has set stays.
void state_own_share(const node_settings& settings) {
  setenv("OMP_NUM_THREADS", std::to_string(settings.cores.size()).c_str(), 0);
  if (!settings.interfaces.empty()) {
    setenv("NCCL_SOCKET_IFNAME", fmt::format("={}", fmt::join(settings.interfaces, ",")).c_str(),
           0);
  }
  setenv("GLOO_SOCKET_IFNAME", settings.interfaces.empty() ? "lo" : settings.interfaces[0].c_str(),
         0);
}

/// Lets the launcher tell a frozen node from a busy one, from before it starts until it exits.
void show_life(control_channel& channel, duration timeout) {
  std::thread([&channel, interval = silence_watch::interval_for(timeout)] {
    gpu::name_thread("spillway-alive");
    while (true) {
      std::this_thread::sleep_for(interval);
      if (channel.has_room()) {
        channel.send(is_asked_to_leave.exchange(false) ? control_kind::leave : control_kind::alive);
      }
    }
  }).detach();
}

/// Skips exit handlers and static destructors, which belong to the process that was forked.
[[noreturn]] void leave(int status) {
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
  _exit(status);
}

control_note next_order(control_channel& channel) {
  std::optional<control_note> order = channel.receive();
  if (!order) {
    end_process_group();
  }
  return *std::move(order);
}

/// A node, and the thread that passes the launcher's orders to it. Never destroyed.
class hosted_node {
 public:
  hosted_node(const plan& planned, const node_settings& settings, control_channel& channel,
              bool wants_tags)
      : plan_(planned), channel_(channel), records_steps_(settings.records_steps) {
    node_.emplace(planned, settings,
                  node_observer{.progress =
                                    [&channel](const json& report) {
                                      // A suspended launcher must not hold the run up.
                                      if (channel.has_room()) {
                                        channel.send(control_kind::progress, report);
                                      }
                                    },
                                .notice =
                                    [&channel](const std::string& line) {
                                      channel.send(control_kind::notice, line);
                                    },
                                .has_forked =
                                    [&] {
                                      if (wants_tags) {
                                        tag_what_stages_print();
                                      }
                                      leave_on_request();
                                      show_life(channel, settings.node_timeout);
                                    }});
  }

  void run() {
    channel_.send(control_kind::address, node_->address());
    node_->start(next_order(channel_).body.get<std::vector<std::string>>());
    channel_.send(control_kind::started);
    std::thread([this] { obey(); }).detach();

    const json report = node_->wait();
    send_steps();
    json last_words{{"report", report}};
    if (const setback* met = node_->setback_met()) {
      last_words["setback"] = pack_setback(*met, plan_);
    } else {
      last_words["figures"] = pack_figures(node_->last_progress(), plan_);
    }
    channel_.send(control_kind::ended, last_words);
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
    }
    // After a failure a step may never return. The launcher ends other ranks that wait for one.
    if (report.is_null() || report.at("status") != "failed") {
      node_.reset();
    }
  }

 private:
  void obey() {
    gpu::name_thread("spillway-orders");
    while (true) {
      const std::optional<control_note> order = channel_.receive(
          records_steps_ ? clock::now() + steps_interval : clock::time_point::max());
      if (!order && channel_.ended()) {
        end_process_group();
      }
      const std::scoped_lock lock(mutex_);
      if (ended_) {
        continue;
      }
      if (order) {
        carry_out(*order);
      }
      if (channel_.has_room()) {
        send_steps();
      }
    }
  }

  void carry_out(const control_note& order) {
    if (order.kind == control_kind::drain) {
      node_->drain();
    } else if (order.kind == control_kind::lose) {
      node_->lose(order.body.at(0), order.body.at(1));
    } else if (order.kind == control_kind::shares) {
      auto changed = std::make_shared<plan>(plan_);
      apply_shares(order.body, *changed);
      node_->change_shares(std::move(changed));
    } else if (order.kind == control_kind::withdraw) {
      for (const json& request : order.body) {
        node_->withdraw(request);
      }
    }
  }

  void send_steps() {
    if (records_steps_) {
      channel_.send(control_kind::steps, pack_steps(node_->take_steps()));
    }
  }

  using clock = control_channel::clock;
  static constexpr std::chrono::milliseconds steps_interval{250};

  const plan& plan_;
  control_channel& channel_;
  bool records_steps_;
  std::optional<node> node_;
  std::mutex mutex_;
  bool ended_ = false;
};

}  // namespace

void node_main(const plan& planned, const node_settings& settings, const node_files& files,
               control_channel& channel, node_parent parent) {
  own_pid_file = files.pid.c_str();
  die_with(parent.pid);
  state_own_share(settings);
  static std::array<char, BUFSIZ> line;
  std::setvbuf(stdout, line.data(), _IOLBF, line.size());

  std::optional<hosted_node> hosted;
  try {
    gpu::pin_thread(pthread_self(), settings.cores);  // Later threads inherit this.
    hosted.emplace(planned, settings, channel, parent.wants_tags).run();
    leave(0);
  } catch (const std::exception& error) {
    channel.send(control_kind::error, explain(error));
  } catch (...) {
    channel.send(control_kind::error, "an exception of an unknown type");
  }
  leave(1);
}

}  // namespace spillway::deploy
