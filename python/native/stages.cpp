// Stands between the runtime and the package's `Instance`, which knows the user's code.
#include "python/native/stages.hpp"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <spillway/options.hpp>

#include "gpu/worker.hpp"
#include "runtime/data/tensor_body.hpp"
#include "runtime/execution/block_context.hpp"
#include "runtime/execution/completion_state.hpp"
#include "runtime/execution/question_log.hpp"
#include "runtime/execution/restoring.hpp"
#include "runtime/workers/worker_gpu.hpp"
#include "runtime/workers/worker_main.hpp"

namespace spillway::python {
namespace {

duration from_seconds(double seconds) {
  if (std::isnan(seconds)) {
    throw py::value_error("a time cannot be NaN");
  }
  constexpr double century = 3e9;
  return duration(std::llround(1e9 * std::clamp(seconds, -century, century)));
}

/// In a worker it has an `Instance`. Elsewhere it has the `Worker` that would make those, and is
/// never started.
class python_instance final : public detail::any_stage,
                              public takes_manifests,
                              public takes_answers {
 public:
  explicit python_instance(py::object instance) : instance_(hold(std::move(instance))) {}

  void run_worker(const json& terms) {
    in_python([&] { instance_->attr("run")(to_python(terms)); });
  }

  void start(context& ctx) override {
    in_python(
        [&] { instance_->attr("start")(py::cast(&ctx, py::return_value_policy::reference)); });
  }
  generator produce(context& /*ctx*/) override { return call("produce"); }
  generator step(const batch& inputs, context& /*ctx*/) override { return call("step", inputs); }
  generator on_timer(const std::string& name, context& /*ctx*/) override {
    return call("on_timer", name);
  }
  generator finish(context& /*ctx*/) override { return call("finish"); }
  task save(context& /*ctx*/) override {
    return in_python([&] { return instance_->attr("save")().cast<task>(); });
  }
  void restore(const task& state, context& /*ctx*/) override { call("restore", state); }
  void hear_answer(std::uint64_t number, const detail::answer& given, context& /*ctx*/) override {
    in_python([&] {
      instance_->attr("hear_answer")(
          number, given.outputs,
          given.failure ? py::object(to_python(std::string_view(*given.failure))) : py::none(),
          given.blames_input);
    });
  }

 private:
  template <class... Arguments>
  generator call(const char* name, const Arguments&... arguments) {
    held_object rest = in_python([&] {
      py::object result = instance_->attr(name)(arguments...);
      return result.is_none() ? nullptr : hold(std::move(result));
    });
    return rest ? resume(std::move(rest)) : generator();
  }

  /// `rest` emits for itself, and yields the time to wait for, True for a version, or None.
  static generator resume(held_object rest) {
    for (;;) {
      std::optional<duration> until;
      bool awaits_version = false;
      const bool has_paused = in_python([&] {
        const auto yielded = py::reinterpret_steal<py::object>(PyIter_Next(rest->ptr()));
        if (PyErr_Occurred() != nullptr) {
          throw py::error_already_set();
        }
        awaits_version = yielded.ptr() == Py_True;
        if (yielded && !yielded.is_none() && !awaits_version) {
          until = from_seconds(yielded.cast<double>());
        }
        return static_cast<bool>(yielded);
      });
      if (!has_paused) {
        co_return;
      }
      if (until) {
        const wait_until pause{*until};
        co_yield pause;
      } else if (awaits_version) {
        const next_version pause;
        co_yield pause;
      } else {
        const next_step pause;
        co_yield pause;
      }
    }
  }

  held_object instance_;
};

py::object find_option(const options& with, const std::string& key, const std::string& type) {
  if (type == "bool") {
    return py::cast(with.find<bool>(key));
  }
  if (type == "int") {
    return py::cast(with.find<std::int64_t>(key));
  }
  if (type == "float") {
    return py::cast(with.find<double>(key));
  }
  if (type == "Path") {
    return py::cast(with.find<std::filesystem::path>(key));
  }
  if (type == "str") {
    const auto text = with.find<std::string>(key);
    return text ? py::object(to_python(std::string_view(*text))) : py::none();
  }
  return to_python(with.find<json>(key).value_or(nullptr));
}

void serve_node(const py::dict& terms, const py::function& make, const py::function& await_call,
                const py::function& at_exit, const py::object& gpu_memory) {
  const json own_terms = json_from(terms);
  const py::gil_scoped_release for_other_threads;
  workers::serve_node(
      own_terms,
      {.make = [&] { return in_python([&] { return std::make_unique<python_instance>(make()); }); },
       .await_call = [&] { in_python([&] { await_call(); }); },
       .at_exit = [&] { in_python([&] { at_exit(); }); },
       .give_back =
           [&](bool model) {
             return in_python(
                 [&] { return gpu_memory.attr("give_back")(model).cast<std::size_t>(); });
           },
       .bring_back = [&] { in_python([&] { gpu_memory.attr("bring_back")(); }); },
       .limit_gpu =
           [&](std::int64_t bytes, bool counted) {
             in_python([&] { gpu_memory.attr("limit")(bytes, counted); });
           }});
}

void bind_context(py::module_& module) {
  // These wait for the node, so the worker's other threads go on meanwhile.
  using unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<context>(module, "Context")
      .def("emit", py::overload_cast<std::string_view, task>(&context::emit))
      .def("defer", &context::defer, unlocked())
      .def("waker", &context::waker, unlocked())
      .def("set_timer", [](context& ctx, double seconds,
                           std::string_view name) { ctx.set_timer(from_seconds(seconds), name); })
      .def("cancel_timer", &context::cancel_timer)
      .def("key", [](const context& ctx) { return to_python(ctx.key()); })
      .def("retire", &context::retire)
      .def("request_commit", &context::request_commit)
      .def("set_total", &context::set_total)
      .def("is_interrupted", &context::is_interrupted)
      .def("block_rows",
           [](context& ctx) { return dynamic_cast<block_context&>(ctx).block_rows(); })
      .def("is_restoring", &context::is_restoring)
      .def("latest", &context::latest, unlocked())
      .def("version", &context::version, unlocked())
      .def("width", &context::width)
      .def("parallel_for",
           [](context& ctx, std::size_t count, const py::function& body) {
             const py::gil_scoped_release others_may_run;
             ctx.parallel_for(count, [&](std::size_t number) { in_python([&] { body(number); }); });
           })
      .def("gpu", [](const context& ctx) { return ctx.on_gpu() ? ctx.gpus().front().ordinal : -1; })
      .def("stream",
           [](const context& ctx) { return reinterpret_cast<std::uintptr_t>(ctx.stream()); })
      .def("pace", &context::pace, unlocked())
      .def(
          "allocate",
          [](context& ctx, int type, const std::vector<std::int64_t>& shape) {
            const auto element = static_cast<dtype>(type);
            return ctx.on_gpu() ? tensor(element, shape) : ctx.allocate(element, shape);
          },
          unlocked())
      .def("replica", &context::replica)
      .def("replicas", &context::replicas)
      .def(
          "all_reduce",
          [](context& ctx, tensor values) {
            ctx.all_reduce(values);
            return values;
          },
          unlocked())
      .def("all_gather", &context::all_gather, unlocked())
      .def(
          "broadcast",
          [](context& ctx, tensor values, int root) {
            ctx.broadcast(values, root);
            return values;
          },
          unlocked())
      .def("elapsed", [](const context& ctx) { return to_seconds(ctx.elapsed()); })
      .def("node", &context::node)
      .def("output_path", &context::output_path, unlocked());
}

}  // namespace

python_stage stage_from(const py::object& found) {
  const py::object outline = found.attr("outline");
  const auto is = [](const py::object& of, const char* name) { return of.attr(name).cast<bool>(); };
  const py::object traits = outline.attr("traits");
  const detail::stage_kind kind{
      .traits = {.outputs = traits.attr("outputs").cast<std::vector<std::string>>(),
                 .only_waits = is(traits, "only_waits"),
                 .writes_files = is(traits, "writes_files"),
                 .batch = traits.attr("batch").cast<std::size_t>(),
                 .devices = traits.attr("devices").cast<std::vector<std::string>>(),
                 .live = is(traits, "live")},
      .is_source = is(outline, "is_source"),
      .is_stateful = is(outline, "is_stateful"),
      .takes_batches = is(outline, "takes_batches"),
      .takes_input = is(outline, "takes_input"),
      .has_timers = is(outline, "has_timers"),
      .may_emit_at_finish = is(outline, "may_emit_at_finish"),
      .may_remember = is(outline, "may_remember")};
  const auto configure = [held = hold(found)](const options& with) {
    return in_python(
        [&] { return std::make_unique<python_instance>(held->attr("configure")(with)); });
  };
  return {.type = {kind, configure},
          .run_worker =
              [](detail::any_stage& unstarted, const json& terms) {
                dynamic_cast<python_instance&>(unstarted).run_worker(terms);
              },
          .steps_in_runs = is(outline, "steps_in_runs"),
          .is_async = is(outline, "is_async"),
          .blocks = static_cast<block_use>(outline.attr("blocks").cast<int>()),
          .uses_threads = is(outline, "uses_threads"),
          .accumulator = text_of(outline.attr("accumulator")),
          .modules = found.attr("modules").cast<python_modules>()};
}

void bind_stages(py::module_& module) {
  py::class_<options>(module, "Options").def("find", find_option).def("refuse", &options::refuse);
  py::class_<completion>(module, "Completion")
      .def("emit", py::overload_cast<std::string_view, task>(&completion::emit, py::const_))
      .def("complete", py::overload_cast<>(&completion::complete, py::const_),
           py::call_guard<py::gil_scoped_release>())
      .def(
          "pass_on", [](const completion& rest) { detail::completion_state::pass_on(rest); },
          py::call_guard<py::gil_scoped_release>())
      .def(
          "ask",
          [](const completion& rest, std::string stage, task asked, std::uint64_t number) {
            detail::completion_state::ask(rest, {std::move(stage), std::move(asked)}, number);
          },
          py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("number", detail::completion_state::number_of)
      .def("fail", [](const completion& rest, const py::str& cause, bool blames_input) {
        blames_input ? detail::completion_state::blame_input(rest, text_of(cause))
                     : rest.fail(text_of(cause));
      });
  bind_context(module);
  module.def("serve_node", serve_node);
  module.def("await_feedback", []() -> py::object {
    const workers::message::feedback heard = workers::own_node().await_feedback();
    const auto* const caller = std::get_if<workers::message::caller>(&heard);
    return caller != nullptr
               ? py::object(py::make_tuple(caller->step, static_cast<int>(caller->state)))
               : py::none();
  });
  module.def("start_gate", gpu::start_gate);
  module.def("withdraw_gate", gpu::withdraw_gate);
  module.def("count_host_copy", [](std::size_t bytes) {
    if (workers::worker_gpu* const own = workers::own_gpu()) {
      own->count_host_copy(bytes);
    }
  });
  module.def("own_gpu", [] {
    const workers::worker_gpu* const own = workers::own_gpu();
    return own != nullptr ? own->device().description().ordinal : -1;
  });
  module.def("usable_host_bytes", [] { return gpu::host_device().memory_bytes; });
  module.def("is_in_call", [] { return workers::own_node().is_in_call(); });
}

}  // namespace spillway::python
