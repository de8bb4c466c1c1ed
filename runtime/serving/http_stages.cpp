#include "runtime/serving/http_stages.hpp"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <spillway/plugin.hpp>

#include "runtime/data/request_field.hpp"
#include "runtime/serving/request_paths.hpp"
#include "runtime/serving/server_link.hpp"

namespace spillway {
namespace {

/// By the model's position.
using server_links = std::deque<server_link>;

/// The parameter only says which options it takes. Its link knows the protocol.
template <bool SpeaksOpenai>
class http_source {
 public:
  // The server is on node 0, which `writes_files` is the way to ask for.
  static inline const stage_traits traits{.only_waits = true, .writes_files = true, .live = true};

  explicit http_source(const options& with) { served_model::from(with, SpeaksOpenai); }
  http_source(std::shared_ptr<server_link> link, std::string address)
      : link_(std::move(link)), address_(std::move(address)) {}
  http_source(const http_source&) = delete;
  http_source& operator=(const http_source&) = delete;
  ~http_source() {
    if (link_) {
      link_->disconnect();
    }
  }

  void start(context& ctx) const {
    if (!link_) {
      throw std::logic_error("it takes requests, so the run needs --listen HOST:PORT");
    }
    link_->connect(address_, ctx.waker());
  }

  [[nodiscard]] generator produce(context& ctx) const {
    while (true) {
      std::deque<server_link::arrival> arrivals = link_->take();
      if (arrivals.empty()) {
        co_yield wait_until{never};
      }
      for (; !arrivals.empty(); arrivals.pop_front()) {
        // That time has passed, and makes the task due when the request came.
        const duration waited = std::chrono::steady_clock::now() - arrivals.front().received;
        co_yield wait_until{ctx.elapsed() - waited};
        co_yield std::move(arrivals.front().request);
      }
    }
  }

 private:
  std::shared_ptr<server_link> link_;
  std::string address_;
};

class reply_sink {
 public:
  static inline const stage_traits traits{.only_waits = true, .writes_files = true, .batch = 64};

  explicit reply_sink(std::shared_ptr<server_links> links = {}) : links_(std::move(links)) {}

  void step(const batch& results) const {
    std::map<std::size_t, std::vector<framed_reply>> by_model;
    std::size_t unsent_bytes = 0;
    for (const task& result : results) {
      // Tasks of other sources may share the stages, and have nobody to answer.
      if (request_number(result)) {
        const std::size_t model = result.field(request_field).at("model");
        by_model[model].push_back(write_reply(links_->at(model).model(), result));
        unsent_bytes += by_model[model].back().body.size();
      }
      if (unsent_bytes >= most_unsent_bytes || &result == &results.back()) {
        for (const auto& [model, replies] : std::exchange(by_model, {})) {
          (*links_)[model].send(replies);
        }
        unsent_bytes = 0;
      }
    }
  }

 private:
  /// Small replies go together. A batch of large ones would take as much memory again.
  static constexpr std::size_t most_unsent_bytes = std::size_t{1} << 20;

  std::shared_ptr<server_links> links_;
};

}  // namespace

void add_http_stages(registry& stages) {
  stages.add<http_source<false>>("http");
  stages.add<http_source<true>>("openai");
  stages.add<reply_sink>("reply");
}

void bind_to_server(plan& planned, const std::string& address) {
  const auto links = std::make_shared<server_links>();
  for (const served_model& model : models_of(planned)) {
    const std::shared_ptr<server_link> link(links, &links->emplace_back(model, links->size()));
    planned.stages[model.source].make = [link, address] {
      return std::make_unique<detail::stage_adapter<http_source<false>>>(link, address);
    };
  }
  for (planned_stage& stage : planned.stages) {
    if (stage.is_reply()) {
      stage.make = [links] { return std::make_unique<detail::stage_adapter<reply_sink>>(links); };
    }
  }
}

}  // namespace spillway
