// Which GPUs the command sees.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "tests/gpu/devices.hpp"
#include "tests/support/command.hpp"

namespace spillway::test {
namespace {

TEST(listing, says_that_there_is_no_driver_without_loading_cuda) {
  SKIP_WITHOUT_STAND_IN();
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) {
    GTEST_SKIP() << "this host has a driver";
  }
  const scratch_folder traces;
  scoped_environment environment;
  environment.set("CUDA_VISIBLE_DEVICES", std::nullopt);
  environment.set("LD_DEBUG", "files");
  environment.set("LD_DEBUG_OUTPUT", traces.path() / "trace");
  const command_result result = run_spillway({"devices"});
  EXPECT_EQ(result.status, 0);
  EXPECT_NE(result.out.find("gpu    none: no NVIDIA driver is installed"), std::string::npos)
      << result;
  std::string loaded;
  for (const auto& trace : std::filesystem::directory_iterator(traces.path())) {
    loaded += read_file(trace);
  }
  EXPECT_NE(loaded.find("libcuda.so.1"), std::string::npos);
  EXPECT_EQ(loaded.find("libcudart"), std::string::npos);
}

TEST(listing, shows_each_gpu) {
  SKIP_WITHOUT_STAND_IN();
  const stand_in_gpus gpus("nvlink mps; nvlink; nvlink; vgpu sms=14 memory_mib=1536; busy");
  const std::string text = run_spillway({"devices"}).out;
  for (const char* expected :
       {"gpu 0  Stand-in GPU: 132 SMs, 80.0 GiB\n"
        "       GPU-01010101-0101-0101-0101-010101010101 (whole)\n"
        "       shared by green contexts, under MPS: 4 partitions of 32 + 32 + 32 + 36 SMs\n"
        "       NVLink to gpu 1, gpu 2: 450 GB/s\n"
        "       PCIe to host: 63 GB/s\n",
        "gpu 3  Stand-in GPU: 14 SMs, 1.5 GiB\n"
        "       GPU-04040404-0404-0404-0404-040404040404 (vGPU)\n"
        "       shared by time slices: 1 partition of 14 SMs\n"
        "       PCIe to host\n"
        "gpu    GPU 4 is left out: "}) {
    EXPECT_NE(text.find(expected), std::string::npos) << text;
  }
  EXPECT_EQ(json::parse(run_spillway({"devices", "--json"}).out).at("devices").at(4),
            json::parse(R"({"kind": "gpu", "name": "Stand-in GPU", "ordinal": 3,
              "uuid": "GPU-04040404-0404-0404-0404-040404040404", "form": "vGPU", "sm_count": 14,
              "partitions": [14], "memory_bytes": 1610612736, "sharing": "time slices", "mps": false,
              "links": [{"kind": "PCIe", "to": "host", "gigabytes_per_second": null}]})"));
}

TEST(listing, follows_cuda_visible_devices) {
  SKIP_WITHOUT_STAND_IN();
  const scratch_folder folder;
  const std::string file = folder.write("pipeline.toml", R"(
    [stages.source]
    uses = "arrivals"
    with = { count = 12 }
    [stages.work]
    uses = "burn"
    from = "source"
    with = { ms = 1 }
    devices = ["cpu"]
  )");
  stand_in_gpus gpus("sms=32; sms=40; sms=48 mig; sms=56");
  const std::vector<std::pair<std::optional<std::string>, std::vector<int>>> cases{
      {"3,1", {56, 40}},
      {"GPU-02020202-0202-0202-0202-020202020202", {40}},
      {"MIG-03030303-0303-0303-0303-030303030303", {48}},
      {"GPU-0404,0", {56, 32}},
      {"1,-1,0", {40}},
      {"nonsense", {}},
      {"", {}},
      {std::nullopt, {32, 40, 48, 56}}};
  for (const auto& [visible, expected] : cases) {
    SCOPED_TRACE(visible.value_or("unset"));
    gpus.set("CUDA_VISIBLE_DEVICES", visible);
    const json listing = json::parse(run_spillway({"devices", "--json"}).out);
    std::vector<int> listed;
    for (const json& device : listing.at("devices")) {
      if (device.at("kind") == "gpu") {
        listed.push_back(device.at("sm_count"));
      }
    }
    EXPECT_EQ(listed, expected);
    EXPECT_EQ(listing.value("why_no_gpu", "").find("CUDA_VISIBLE_DEVICES") == 0, expected.empty());

    const auto run_on = [&](const std::string& kind) {
      const scratch_folder run;
      const command_result result =
          run_spillway({"run", file, "--nodes", "2", "--out", run.path() / "out", "--set",
                        "stages.work.devices=['" + kind + "']"});
      if (result.status == 0) {
        EXPECT_EQ(read_json(run.path() / "out/report.json")["stages"]["work"]["completed"], 12);
      }
      return result;
    };
    const command_result on_host = run_on("cpu");
    EXPECT_EQ(on_host.status, 0) << on_host;
    const command_result on_gpu = run_on("gpu");
    EXPECT_EQ(on_gpu.status, expected.empty() ? 2 : 0) << on_gpu;
  }
}

}  // namespace
}  // namespace spillway::test
