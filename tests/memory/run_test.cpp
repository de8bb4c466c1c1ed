#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <spillway/spillway.hpp>

#include "runtime/execution/batch_limit.hpp"
#include "tests/memory/either_device.hpp"
#include "tests/memory/patterns.hpp"
#include "tests/support/command.hpp"

namespace spillway::test {
namespace {
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// A stage that runs wherever it is put.
template <class Input, class Result = void>
struct anywhere {
  static inline const stage_traits traits{.devices = {"gpu", "cpu"}};
  using function = std::function<Result(const Input&, context&)>;
  explicit anywhere(function given) : body(std::move(given)) {}
  Result step(const Input& input, context& ctx) { return body(input, ctx); }
  function body;
};

class memory_runs : public either_device {
 protected:
  void SetUp() override {
    either_device::SetUp();
    if (gpus) {
      gpus->set("CUDA_VISIBLE_DEVICES", "0");
    }
  }

  stage_ref numbers(int count) {
    return stages.add("numbers", "arrivals").with({{"count", count}});
  }

  /// One step emits them all, so that the next stage finds full batches.
  stage_ref burst(int count) {
    const auto emit_all = [count](const task&, context& ctx) {
      for (int number = 0; number < count; ++number) {
        ctx.emit(task().set_field("number", number));
      }
    };
    return stages.add("burst", emit_all).from(numbers(1));
  }

  template <class Input = task, class Result = void>
  stage_ref add(const std::string& name, typename anywhere<Input, Result>::function body) {
    return stages.add<anywhere<Input, Result>>(name, std::move(body)).devices({GetParam()});
  }

  json run_in(std::size_t memory_bytes, int cores = 2) {
    return run(stages,
               {.out = folder.path() / "run", .cores = cores, .memory_bytes = memory_bytes});
  }

  scratch_folder folder;
  pipeline stages;
};

INSTANTIATE_TEST_SUITE_P(on, memory_runs, testing::Values("cpu", "gpu"), kind_as_name);

// shared-device-memory
TEST_P(memory_runs, only_the_stage_that_passes_its_half_of_a_device_fails) {
  std::vector<tensor> hoard;
  std::string refusal;
  std::size_t got = 0;
  const auto keep_allocating = [&](context& ctx) {
    for (;;) {
      hoard.push_back(ctx.allocate(dtype::uint8, {100 * mib}));
    }
  };
  const auto greedy = add("greedy", [&](const task& input, context& ctx) {
    try {
      keep_allocating(ctx);
    } catch (const out_of_memory& error) {
      refusal = error.what();
    }
    ctx.emit(input);
  });
  const auto modest = add("modest", [&](const task&, context& ctx) {
    got = ctx.allocate(dtype::uint8, {512 * mib}).size_bytes();
  });
  stage_ref(greedy).from(numbers(1)).memory(512 * mib);
  stage_ref(modest).from(greedy).memory(512 * mib);
  run_in(1024 * mib);
  EXPECT_THAT(refusal, AllOf(HasSubstr(R"(stage "greedy" asked for 100MiB)"),
                             HasSubstr("holds 500MiB and its `memory` is 512MiB")));
  EXPECT_EQ(got, 512 * mib);
}

struct served_model {
  static inline const stage_traits traits{.devices = {"gpu", "cpu"}};
  served_model(int number, std::atomic<int>* intact_steps) : seed(number), intact(intact_steps) {}

  void start(context& ctx) {
    for (tensor& layer : layers) {
      layer = ctx.to_device(scattered(pattern(64 * kib, seed)));
    }
  }
  void step(const task&, context& ctx) {
    const auto is_intact = [&](tensor& layer) {
      std::ignore = layer.mutable_data();  // So that it is read from the device afresh.
      return layer.on_gpu() == ctx.on_gpu() && has_pattern(layer, seed);
    };
    *intact += std::ranges::all_of(layers, is_intact) ? 1 : 0;
  }

  int seed;
  std::atomic<int>* intact;
  std::array<tensor, 3> layers;
};

TEST_P(memory_runs, one_small_device_serves_many_models) {
  std::atomic<int> intact = 0;
  const auto requests = numbers(20);
  for (int number = 0; number < 8; ++number) {
    stages.add<served_model>(fmt::format("model{}", number), number, &intact)
        .from(requests)
        .queue(2)
        .devices({GetParam()});
  }
  run_in(5 * 64 * kib);
  EXPECT_EQ(intact, 8 * 20);
}

TEST_P(memory_runs, of_two_steps_that_wait_for_each_other_one_is_made_again) {
  std::atomic<int> halves_taken = 0;
  const auto take_two_halves = [&](const task& input, context& ctx) {
    const tensor first = ctx.allocate(dtype::uint8, {mib});
    ctx.emit(input);
    ++halves_taken;
    EXPECT_TRUE(eventually([&] { return halves_taken >= 2; }));
    const tensor second = ctx.allocate(dtype::uint8, {mib});
  };
  const auto source = numbers(1);
  add("left", take_two_halves).from(source);
  add("right", take_two_halves).from(source);
  const json done = run_in(2 * mib)["stages"];
  EXPECT_EQ(done["left"]["retried"].get<int>() + done["right"]["retried"].get<int>(), 1);
  EXPECT_EQ(done["left"]["emitted"], 1);
  EXPECT_EQ(done["right"]["emitted"], 1);
}

TEST_P(memory_runs, queued_outputs_never_starve_their_maker_or_their_reader) {
  std::atomic<int> intact = 0;
  auto make = add("make", [](const task& input, context& ctx) {
    const tensor elements = scattered(pattern(64 * kib, input.field("number")));
    ctx.emit(input.derive().set_tensor("x", ctx.to_device(elements)));
  });
  auto read = add("read", [&](const task& input, context& ctx) {
    const tensor scratch = ctx.allocate(dtype::uint8, {64 * kib});
    const tensor placed = ctx.to_device(input.tensor("x"));
    intact += placed.data() != nullptr && has_pattern(placed, input.field("number")) ? 1 : 0;
  });
  read.from(make.from(burst(100))).queue(50);
  run_in(3 * 64 * kib, 1);
  EXPECT_EQ(intact, 100);
}

TEST_P(memory_runs, a_halved_batch_gives_what_smaller_batches_would) {
  std::mutex mutex;
  std::vector<std::size_t> sizes;
  const auto parts = burst(60);
  auto work = add<batch>("work", [&](const batch& inputs, context& ctx) {
    for (const task& input : inputs) {
      ctx.emit(input.derive());
      ctx.emit(input.derive());
    }
    const tensor scratch = ctx.allocate(dtype::uint8, {std::ssize(inputs), kib});
    const std::scoped_lock lock(mutex);
    sizes.push_back(inputs.size());
  });
  work.from(parts).batch(16).queue(64).instances(1).memory(5 * kib);
  std::vector<batch> groups;
  stages.add("join", [&](const batch& group) { groups.push_back(group); }).from(work).gather(parts);
  const json done = run_in(mib)["stages"]["work"];

  ASSERT_EQ(groups.size(), 1);
  ASSERT_EQ(groups[0].size(), 120);
  for (int position = 0; const task& output : groups[0]) {
    EXPECT_EQ(output.id(), fmt::format("numbers.0.burst.{}.work.{}", position / 2, position % 2));
    EXPECT_EQ(output.field("number"), position++ / 2);
  }
  EXPECT_EQ(sizes, std::vector<std::size_t>(15, 4));
  EXPECT_EQ(done["completed"], 60);
  EXPECT_EQ(done["retried"], 16 + 8 + 8);  // Two halvings, and one probe.
}

TEST_P(memory_runs, a_task_that_does_not_fit_alone_is_the_one_that_fails) {
  add<batch>("work",
             [](const batch& inputs, context& ctx) {
               for (const task& input : inputs) {
                 const tensor scratch =
                     ctx.allocate(dtype::uint8, {input.field("number") == 5 ? mib : kib});
               }
             })
      .from(burst(8))
      .batch(8)
      .instances(1);
  EXPECT_THAT([&] { run_in(512 * kib); },
              ThrowsMessage<run_error>(AllOf(HasSubstr("failed on task numbers.0.burst.5:"),
                                             HasSubstr("Raise --memory"))));
  EXPECT_EQ(read_json(folder.path() / "run/report.json")["stages"]["work"]["completed"], 5);
}

generator yield_then_allocate(const batch& inputs, context& ctx, bool emits_first) {
  if (emits_first) {
    co_yield inputs.front();
  }
  co_yield next_step{};
  const tensor scratch = ctx.allocate(dtype::uint8, {std::ssize(inputs), kib});
  for (const task& input : inputs) {
    co_yield input;
  }
}

TEST_P(memory_runs, a_generator_is_halved_only_until_it_has_emitted) {
  const auto add_generator = [&](const std::string& name, bool emits_first) {
    const auto body = [=](const batch& inputs, context& ctx) {
      return yield_then_allocate(inputs, ctx, emits_first);
    };
    return add<batch, generator>(name, body).batch(8).instances(1).memory(2 * kib);
  };
  add_generator("quiet", false).from(burst(8));
  EXPECT_EQ(run_in(mib)["stages"]["quiet"]["emitted"], 8);

  std::filesystem::remove_all(folder.path() / "run");
  stages = pipeline();
  add_generator("loud", true).from(burst(8));
  EXPECT_THAT([&] { run_in(mib); }, ThrowsMessage<run_error>(HasSubstr("failed on 8 tasks")));
}

TEST_P(memory_runs, a_gathered_group_is_never_halved) {
  const auto parts = burst(8);
  add<batch>("join",
             [](const batch& group, context& ctx) {
               const tensor scratch = ctx.allocate(dtype::uint8, {std::ssize(group), kib});
             })
      .from(parts)
      .gather(parts);
  EXPECT_THAT([&] { run_in(4 * kib); }, ThrowsMessage<run_error>(HasSubstr("failed on 8 tasks")));
}

TEST_P(memory_runs, a_tensor_passes_through_stages_at_one_address) {
  std::atomic<int> in_place = 0;
  auto make = add("make", [](const task& input, context& ctx) {
    const tensor made = ctx.to_device(scattered(pattern(kib, input.index())));
    ctx.emit(input.derive().set_tensor("x", made).set_field(
        "address", reinterpret_cast<std::uintptr_t>(made.data())));
  });
  const auto relay = stages.add("relay", "pass").from(make.from(numbers(10))).devices({"cpu"});
  add("use", [&](const task& input, context& ctx) {
    const tensor placed = ctx.to_device(input.tensor("x"));
    const bool same = input.field("address") == reinterpret_cast<std::uintptr_t>(placed.data());
    in_place += same && placed.on_gpu() == on_gpu() && has_pattern(placed, input.index()) ? 1 : 0;
  }).from(relay);
  run_in(mib);
  EXPECT_EQ(in_place, 10);
}

TEST(batch_limit, probes_less_often_while_probes_fail_and_recovers_when_they_fit) {
  batch_limit limit(1, 16);
  const auto failures_in = [&](int steps, std::size_t fitting) {
    int failures = 0;
    for (int step = 0; step < steps; ++step) {
      const bool fits = limit.tasks() <= fitting;
      fits ? limit.fitted(limit.tasks()) : limit.overflowed(limit.tasks());
      failures += fits ? 0 : 1;
    }
    return failures;
  };
  EXPECT_EQ(failures_in(1000, 5), 8);
  EXPECT_EQ(failures_in(600, 16), 0);
  EXPECT_EQ(limit.tasks(), 16);
}

class memory_command : public testing::Test {
 protected:
  command_result check(const std::string& quota, const std::string& flag) {
    const auto file = folder.write("p.toml", fmt::format(R"([stages]
source = {{uses = "arrivals"}}
a = {{uses = "pass", from = "source", devices = "cpu", memory = {0}}}
b = {{uses = "pass", from = "source", devices = "cpu", memory = {0}}})",
                                                         quota));
    return run_spillway({"check", file, "--memory", flag});
  }

  /// Whether each of two tensors, a large one and a small one, came to the second node's GPU.
  std::vector<bool> arrivals_on_gpu(const std::string& devices, const std::string& reader) {
    const stand_in_gpus gpus(devices);
    const auto file = folder.write("p.toml", fmt::format(R"(pipeline.plugins = ["tensor_stages"]
[stages]
source = {{uses = "arrivals", with = {{count = 12}}}}
fill = {{uses = "fill", from = "source", nodes = 0}}
verify = {{uses = "verify", from = "fill", nodes = 1, devices = "{}"}}
results = {{uses = "jsonl", from = "verify", with = {{path = "results.jsonl"}}}})",
                                                         reader));
    const scratch_folder out;
    const command_result result = run_spillway({"run", file, "--nodes", "2", "--out", out.path()});
    EXPECT_EQ(result.status, 0) << result;
    const std::vector<json> lines = read_json_lines(out.path() / "results.jsonl");
    EXPECT_EQ(lines.size(), 12);
    std::vector<bool> on_gpu(2);
    for (const json& line : lines) {
      EXPECT_EQ(line["intact"], true);
      if (line["arrived_on_gpu"]) {
        on_gpu[line["index"].get<int>() % 2] = true;
      }
    }
    return on_gpu;
  }

  scratch_folder folder;
};

TEST_F(memory_command, check_tells_whether_quotas_are_guaranteed) {
  EXPECT_THAT(check("'512MiB'", "1 gib").out, HasSubstr("1GiB of 1GiB, so each is guaranteed"));
  EXPECT_THAT(check("'768MiB'", "1GiB").out, HasSubstr("1.5GiB of 1GiB, so they are only limits"));
}

TEST_F(memory_command, a_size_that_is_wrong_or_cannot_be_met_is_refused) {
  const auto expect_refusal = [](const command_result& result, const std::string& cause) {
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr(cause));
  };
  expect_refusal(
      check("'2GiB'", "1GiB"),
      R"(p.toml:3: stage "a": memory is 2GiB, but stages may use only 1GiB on the host)");
  expect_refusal(check("'900TiB'", "1000TiB"), "use a larger device");
  expect_refusal(check("512", "1GiB"), "memory must be a size with its unit");
  expect_refusal(check("'1MiB'", "8"), "--memory: it must be a size with its unit");
  expect_refusal(check("'1MiB'", "0MiB"), "between 1B and");
}

TEST_F(memory_command, gpu_tensors_cross_nodes_by_ipc_or_else_through_the_host) {
  if (!stand_in_gpus::available()) {
    GTEST_SKIP() << "this build has no CUDA back end";
  }
  const std::vector through_the_host{false, false};
  EXPECT_EQ(arrivals_on_gpu("sms=16 nvlink; sms=16 nvlink", "gpu"), (std::vector{true, false}));
  EXPECT_EQ(arrivals_on_gpu("sms=16 nvlink; sms=16 nvlink", "cpu"), through_the_host);
  EXPECT_EQ(arrivals_on_gpu("sms=16 nvlink no_ipc; sms=16 nvlink", "gpu"), through_the_host);
  EXPECT_EQ(arrivals_on_gpu("sms=16; sms=16", "gpu"), through_the_host);
}

}  // namespace
}  // namespace spillway::test
