#include "runtime/server/server_main.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/socket.h>

#include "gpu/host/thread_tuning.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/server/access.hpp"
#include "runtime/server/routes.hpp"

namespace spillway::control {
namespace {

/// For callers to read their answers once the run has ended.
constexpr std::chrono::seconds last_words_time{5};
/// So that answers go out while a stream of others comes in.
constexpr std::size_t reads_in_a_turn = 8;
constexpr std::size_t most_untold_callers = 16'384;

class server_loop {
 public:
  server_loop(const http_port& port, int links, const std::vector<served_model>& models,
              control_channel& lead)
      : links_(links),
        lead_(lead),
        routes_(endpoints_),
        server_(port,
                {.screen = [&port](const http_exchange& each) { return check_access(each, port); },
                 .handle = [this](http_exchange& each) { routes_.handle(each); }}) {
    for (const served_model& model : models) {
      endpoints_.emplace_back(model, numbers_);
    }
  }

  void run() {
    lead_.send(control_kind::started);
    if (auto first = lead_.receive()) {
      obey(*std::move(first));
      obey_arrived();
    }
    while (!lead_.ended() &&
           (close_by_ == never_due || (server_.is_sending() && clock::now() < close_by_))) {
      const std::vector<pollfd> seen = wait();
      // The order to drop the last generation's links is sent before the next makes any.
      if (seen[0].revents != 0 || seen[1].revents != 0) {
        obey_arrived();
      }
      if (seen[0].revents != 0) {
        accept_link();
      }
      for (std::size_t position = 0; position < endpoints_.size(); ++position) {
        if (seen[2 + position].revents != 0 || endpoints_[position].due_at() <= clock::now()) {
          endpoints_[position].receive(reads_in_a_turn);
        }
      }
      server_.run();
      std::ranges::for_each(endpoints_, &model_endpoint::send);
      tell_lead();
    }
  }

 private:
  using clock = std::chrono::steady_clock;
  static constexpr clock::time_point never_due = clock::time_point::max();

  /// Returns the links' socket, the lead's and then each endpoint's.
  std::vector<pollfd> wait() {
    std::vector<pollfd> descriptors{{.fd = links_, .events = POLLIN}};
    lead_.watch(descriptors);
    clock::time_point until = std::min(close_by_, server_.due_at());
    for (const model_endpoint& endpoint : endpoints_) {
      endpoint.watch(descriptors);
      until = std::min(until, endpoint.due_at());
    }
    server_.watch(descriptors);
    wait_for_any(descriptors, until);
    return descriptors;
  }

  void accept_link() {
    descriptor link(accept4(links_, nullptr, nullptr, SOCK_CLOEXEC));
    ucred peer{};
    socklen_t size = sizeof(peer);
    const timeval patience{.tv_sec = 5};
    link_frame first;
    // Any process can reach a socket that has no file.
    if (getsockopt(link.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == geteuid() &&
        setsockopt(link.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) == 0 &&
        recv(link.get(), &first, sizeof(first), MSG_WAITALL) == sizeof(first) &&
        first.number < endpoints_.size() && fcntl(link.get(), F_SETFL, O_NONBLOCK) == 0) {
      endpoints_[first.number].link_to_node(std::move(link));
    }
  }

  void obey_arrived() {
    for (control_note& order : lead_.take_arrived()) {
      obey(std::move(order));
    }
  }

  void obey(control_note order) {
    if (order.kind == control_kind::progress) {
      routes_.show(std::move(order.body));
      return;
    }
    for (model_endpoint& endpoint : endpoints_) {
      endpoint.receive();
      if (order.kind == control_kind::drain) {
        endpoint.close();
      } else if (order.kind == control_kind::relink) {
        endpoint.lose_link(order.body);
      } else if (order.kind == control_kind::dismiss) {
        endpoint.refuse_all("the run has ended");
      }
    }
    if (order.kind == control_kind::dismiss) {
      close_by_ = clock::now() + last_words_time;
    }
    if (order.kind == control_kind::drain) {
      owes_pause_ = true;
    } else {
      lead_.send(control_kind::figures, routes_.figures_of_models());
    }
  }

  void tell_lead() {
    // A suspended lead must not hold the callers up.
    if (!numbers_.news.empty() && lead_.has_room()) {
      lead_.send(control_kind::callers, std::exchange(numbers_.news, {}));
    }
    while (numbers_.news.size() > most_untold_callers) {
      numbers_.news.erase(numbers_.news.begin());
    }
    if (owes_pause_ && std::ranges::all_of(endpoints_, &model_endpoint::is_owed_nothing)) {
      owes_pause_ = false;
      lead_.send(control_kind::paused);
    }
  }

  int links_;
  control_channel& lead_;
  model_endpoint::numbering numbers_;
  std::deque<model_endpoint> endpoints_;
  routes routes_;
  http_server server_;
  bool owes_pause_ = false;
  clock::time_point close_by_ = never_due;
};

}  // namespace

void server_main(const http_port& port, int links, const std::vector<served_model>& models,
                 control_channel& lead) {
  gpu::name_thread("spillway-http");
  gpu::prefer_quick_wakeups();
  // Left to itself, the allocator would keep freed bodies of up to 32 MiB from the system.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  // Never destroyed: the library aborts if it is stopped while a request waits.
  std::optional<server_loop> loop;
  try {
    loop.emplace(port, links, models, lead).run();
    _exit(0);
  } catch (const std::exception& error) {
    lead.send(control_kind::error, explain(error));
  }
  _exit(1);
}

}  // namespace spillway::control
