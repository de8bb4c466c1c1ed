#include "tests/scheduling/random_graph.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <spillway/error.hpp>

#include "tests/scheduling/virtual_cluster.hpp"

namespace spillway::test {
namespace {
using namespace std::chrono_literals;
using stage_model = random_graph::stage_model;
using kind = stage_model::kind;

// What a stage does depends on a task's id alone, so that the order of steps does not matter.
std::size_t outputs_for(const stage_model& model, const std::string& id) {
  return std::hash<std::string>()(id + model.name) % model.outputs;
}
bool goes_aside(std::size_t ordinal) { return ordinal % 3 == 2; }

std::string joined(const std::vector<std::string>& ids) {
  std::string text;
  for (const std::string& id : ids) {
    text.append(id).append(" ");
  }
  return text;
}

class modelled {
 public:
  static inline const stage_traits traits{.outputs = {"side", "weights"},
                                          .devices = {"gpu", "cpu"}};
  explicit modelled(stage_model model) : model_(std::move(model)) {}

  void finish(context& ctx) const {
    if (model_.leads_after) {
      ctx.emit("weights", task());
    }
  }

 protected:
  void begin(const std::string& entry, context& ctx) {
    (*model_.log)[model_.name].push_back(entry);
    spend(model_.cost);
    if (model_.follows && std::exchange(version_, ctx.version()) > ctx.version()) {
      throw std::logic_error("a version went backwards");
    }
  }
  static void emit(const task& input, std::size_t ordinal, context& ctx) {
    task output = input.derive();
    output.set_tensor("load", tensor(dtype::uint8, {static_cast<std::int64_t>(ordinal % 4) * 700}));
    ctx.emit(goes_aside(ordinal) ? "side" : "", std::move(output));
  }
  void emit_all(const task& input, context& ctx) {
    for (std::size_t ordinal = 0; ordinal < outputs_for(model_, input.id()); ++ordinal) {
      emit(input, ordinal, ctx);
    }
    lead(input, ctx);
  }
  void take_all(const batch& inputs, context& ctx) {
    for (const task& input : inputs) {
      begin(input.id(), ctx);
      emit_all(input, ctx);
    }
  }
  /// After the input's other outputs, so as not to change their ordinals.
  void lead(const task& input, context& ctx) {
    if (model_.leads_after && ++steps_ > *model_.leads_after) {
      ctx.emit("weights", input.derive());
    }
  }
  [[nodiscard]] const stage_model& model() const { return model_; }

 private:
  stage_model model_;
  std::size_t steps_ = 0;
  std::uint64_t version_ = 0;
};

struct source : modelled {
  using modelled::modelled;
  generator produce(context& ctx) const {
    for (std::size_t ordinal = 0; ordinal < model().outputs; ++ordinal) {
      spend(model().cost);
      emit(task(), ordinal, ctx);
      co_yield next_step{};
    }
  }
};

struct waiting_source : source {
  using source::source;
  static inline const stage_traits traits{.outputs = {"side", "weights"}, .only_waits = true};
};

struct plain : modelled {
  using modelled::modelled;
  void step(const task& input, context& ctx) {
    begin(input.id(), ctx);
    emit_all(input, ctx);
  }
};

struct stateful : plain {
  using plain::plain;
  static task save() { return {}; }
  static void restore(const task& /*state*/) {}
};

struct generating : modelled {
  using modelled::modelled;
  generator step(const task& input, context& ctx) {
    begin(input.id(), ctx);
    const std::uint64_t version = model().follows ? ctx.version() : 0;
    for (std::size_t ordinal = 0; ordinal < outputs_for(model(), input.id()); ++ordinal) {
      co_yield wait_until{ctx.elapsed() + 300us * (ordinal % 2)};
      if (model().follows && ctx.version() != version) {
        throw std::logic_error("the version changed within a task");
      }
      emit(input, ordinal, ctx);
    }
    lead(input, ctx);
  }
};

struct batching : modelled {
  using modelled::modelled;
  void step(const batch& inputs, context& ctx) { take_all(inputs, ctx); }
};

struct replicated : modelled {
  using modelled::modelled;
  generator step(const batch& inputs, context& ctx) {
    co_yield next_step{};
    take_all(inputs, ctx);
  }
  static task save() { return {}; }
  static void restore(const task& /*state*/) {}
};

struct gathering : modelled {
  using modelled::modelled;
  void step(const batch& parts, context& ctx) {
    std::vector<std::string> ids;
    std::ranges::transform(parts, std::back_inserter(ids), &task::id);
    begin(joined(ids), ctx);
    emit_all(parts.front(), ctx);
  }
};

class builder {
 public:
  builder(std::mt19937_64& random, deliveries& log) : random_(random), log_(log) {}

  std::vector<stage_model> models;
  pipeline stages;
  cluster_shape shape;

  void build() {
    shape.cores.resize(chance(2) ? 1 : 2 + below(3));
    std::ranges::generate(shape.cores, [&] { return 1 + static_cast<int>(below(3)); });
    if (chance(3)) {
      shape = with_gpus(shape.cores, 1 + static_cast<int>(below(2)));
    }
    const std::size_t count = 3 + below(7);
    while (models.size() < count) {
      models.push_back(make_model());
    }
    // Leaders come before their followers, so that a first version can always be reached.
    std::map<std::size_t, std::size_t> leaders;
    for (std::size_t stage = 1; stage < count; ++stage) {
      if (chance(4)) {
        models[stage].follows = true;
        models[leaders[stage] = below(stage)].leads_after = below(40);
      }
    }
    for (const stage_model& model : models) {
      refs_.push_back(add(model));
      configure(model, refs_.back());
    }
    for (const auto& [follower, leader] : leaders) {
      refs_[follower].follows(refs_[leader].output("weights"));
    }
    stages.policy(std::array{"cascade", "cascade", "silo", "shared"}[below(4)]);
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }

  stage_model make_model() {
    stage_model model{.name = "s" + std::to_string(models.size()),
                      .cost = std::array<duration, 4>{1us, 40us, 900us, 6ms}[below(4)],
                      .log = &log_};
    if (models.empty() || chance(6)) {
      model.is = kind::source;
      model.outputs = below(60);
      return model;
    }
    model.is = static_cast<kind>(1 + below(6));
    model.outputs = 3 + below(2);
    for (std::size_t edges = chance(3) ? 2 : 1; edges > 0; --edges) {
      const std::size_t input = models.size() - 1 - below(std::min<std::size_t>(models.size(), 3));
      if (model.inputs.empty() || model.inputs.front().stage != input) {
        model.inputs.push_back({input, chance(5)});
      }
    }
    if (model.is == kind::gathering) {
      std::size_t origin = model.inputs.front().stage;
      while (!models[origin].inputs.empty() && !chance(3)) {
        origin = models[origin].inputs.front().stage;
      }
      model.gathers = origin;
    }
    return model;
  }

  stage_ref add(const stage_model& model) {
    switch (model.is) {
      case kind::source:
        return chance(2) ? stages.add<source>(model.name, model)
                         : stages.add<waiting_source>(model.name, model);
      case kind::generating:
        return stages.add<generating>(model.name, model);
      case kind::batching:
        return stages.add<batching>(model.name, model).batch(1 + below(6));
      case kind::stateful:
        return stages.add<stateful>(model.name, model);
      case kind::replicated:
        return stages.add<replicated>(model.name, model).batch(1 + below(3)).replicas(1 + below(3));
      case kind::gathering:
        return stages.add<gathering>(model.name, model).gather(refs_[*model.gathers]);
      case kind::plain:
        break;
    }
    return stages.add<plain>(model.name, model);
  }

  void configure(const stage_model& model, stage_ref stage) {
    if (chance(4)) {
      stage.nodes({static_cast<int>(below(shape.cores.size()))});
    }
    if (model.is == kind::source) {
      return;
    }
    for (const stage_model::edge& input : model.inputs) {
      stage.from(input.side ? refs_[input.stage].output("side") : models[input.stage].name);
    }
    if (chance(2)) {
      stage.queue(1 + below(4));
    } else if (chance(2)) {
      stage.queue_bytes(500 + below(4000));
    }
    if (chance(3)) {
      stage.share(0.02 + 0.01 * static_cast<double>(below(10)));
    }
    if (chance(5)) {
      stage.deadline(5ms);
    }
    if (chance(12)) {
      stage.width(shape.gpus.empty() ? 2 : 0.5);
    }
    if (chance(2)) {
      stage.devices(chance(2) ? std::vector<std::string>{"gpu", "cpu"}
                              : std::vector<std::string>{"cpu"});
    }
    if (model.is != kind::stateful && model.is != kind::replicated && chance(6)) {
      stage.instances(1 + below(3));
    }
  }

  std::mt19937_64& random_;
  deliveries& log_;
  std::vector<stage_ref> refs_;
};

/// A task in the interpreter.
struct traced {
  std::string id;
  /// By stage: the task that it received, or as a source emitted, from which this descends.
  std::map<std::size_t, std::string> ancestors;
  bool side = false;
};

std::vector<std::vector<traced>> group_by(std::size_t origin, std::vector<traced> parts) {
  std::ranges::sort(parts, [](const traced& left, const traced& right) {
    return strverscmp(left.id.c_str(), right.id.c_str()) < 0;
  });
  std::map<std::string, std::vector<traced>> groups;
  for (const traced& part : parts) {
    const auto ancestor = part.ancestors.find(origin);
    groups[ancestor == part.ancestors.end() ? "alone " + part.id : ancestor->second].push_back(
        part);
  }
  std::vector<std::vector<traced>> result;
  result.reserve(groups.size());
  for (auto& [ancestor, group] : groups) {
    result.push_back(std::move(group));
  }
  return result;
}

/// The inputs of each of a stage's steps.
std::vector<std::vector<traced>> steps_of(const stage_model& model,
                                          const std::vector<std::vector<traced>>& emitted) {
  std::vector<traced> inputs;
  for (const stage_model::edge& edge : model.inputs) {
    std::ranges::copy_if(emitted[edge.stage], std::back_inserter(inputs),
                         [&](const traced& each) { return each.side == edge.side; });
  }
  if (model.gathers) {
    return group_by(*model.gathers, std::move(inputs));
  }
  std::vector<std::vector<traced>> steps;
  steps.reserve(inputs.size());
  for (const traced& input : inputs) {
    steps.push_back({input});
  }
  return steps;
}

deliveries sorted(deliveries log) {
  for (auto& [name, entries] : log) {
    std::ranges::sort(entries);
  }
  return log;
}

}  // namespace

random_graph::random_graph(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int attempt = 1;; ++attempt) {
    builder graph(random, log_);
    graph.build();
    try {
      plan_ = make_plan(graph.stages, graph.shape);
      models_ = std::move(graph.models);
      return;
    } catch (const pipeline_error&) {
      // Some gathers and widths are rightly refused.
      if (attempt == 100) {
        throw;
      }
    }
  }
}

deliveries random_graph::observed() const { return sorted(log_); }

deliveries random_graph::expected() const {
  deliveries log;
  std::vector<std::vector<traced>> emitted(models_.size());
  for (std::size_t stage = 0; stage < models_.size(); ++stage) {
    const stage_model& model = models_[stage];
    for (std::size_t ordinal = 0; model.is == kind::source && ordinal < model.outputs; ++ordinal) {
      const std::string id = model.name + "." + std::to_string(ordinal);
      emitted[stage].push_back({id, {{stage, id}}, goes_aside(ordinal)});
    }
    for (const std::vector<traced>& inputs : steps_of(model, emitted)) {
      std::vector<std::string> ids;
      traced parent = inputs.front();
      for (const traced& input : inputs) {
        ids.push_back(input.id);
        parent.ancestors.insert(input.ancestors.begin(), input.ancestors.end());
      }
      log[model.name].push_back(model.gathers ? joined(ids) : parent.id);
      parent.ancestors[stage] = parent.id;
      for (std::size_t ordinal = 0; ordinal < outputs_for(model, parent.id); ++ordinal) {
        emitted[stage].push_back({parent.id + "." + model.name + "." + std::to_string(ordinal),
                                  parent.ancestors, goes_aside(ordinal)});
      }
    }
  }
  return sorted(std::move(log));
}

}  // namespace spillway::test
