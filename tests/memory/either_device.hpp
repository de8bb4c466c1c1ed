#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "tests/support/stand_in_gpus.hpp"

namespace spillway::test {

/// The parameter is "cpu", or "gpu" for a stand-in.
class either_device : public testing::TestWithParam<std::string> {
 protected:
  [[nodiscard]] static bool on_gpu() { return GetParam() == "gpu"; }

  void SetUp() override {
    if (on_gpu() && !stand_in_gpus::available()) {
      GTEST_SKIP() << "this build has no CUDA back end";
    }
    if (on_gpu()) {
      gpus.emplace("sms=32 memory_mib=2048; sms=32 memory_mib=2048");
    }
  }

  std::optional<stand_in_gpus> gpus;
};

inline std::string kind_as_name(const testing::TestParamInfo<std::string>& kind) {
  return kind.param;
}

}  // namespace spillway::test
