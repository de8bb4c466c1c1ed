#pragma once

#include <fmt/format.h>

#include <map>

#include "benchmarks/gpu_check/findings.hpp"

namespace spillway::gpu_check {

/// `teraflops` is by SM count. Work that escaped a quarter of the card would be four times as fast
/// for each SM as on all of it. The margin is for the higher clock of a card that draws less power.
inline void expect_speed_to_follow_sms(findings& found, const std::map<int, double>& teraflops) {
  found.expect(teraflops.size() > 1, "fewer than two sizes of partition were measured");
  for (const auto& [sms, speed] : teraflops) {
    found.figure(fmt::format("teraflops_on_{}_sms", sms), speed);
    const auto& [all_sms, full_speed] = *teraflops.rbegin();
    const double relative = speed / sms / (full_speed / all_sms);
    found.expect(relative > 0.5 && relative < 1.6,
                 fmt::format("each of {} SMs is {:.2f} times as fast as each of {}", sms, relative,
                             all_sms));
  }
}

}  // namespace spillway::gpu_check
