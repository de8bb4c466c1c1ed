#include "benchmarks/gpu_check/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

namespace spillway::gpu_check {

using nlohmann::ordered_json;

findings::findings(std::filesystem::path folder, bool quick)
    : folder_(std::move(folder)),
      quick_(quick),
      content_(std::make_unique<ordered_json>(ordered_json::object())) {}

findings::~findings() = default;

void findings::figure(const std::string& name, double value) {
  (*content_)["figures"][name] = value;
  save();
}

void findings::figure(const std::string& name, const std::string& value) {
  (*content_)["figures"][name] = value;
  save();
}

void findings::detail(const std::string& name, const nlohmann::json& value) {
  (*content_)["details"][name] = value;
  save();
}

void findings::note(const std::string& text) {
  (*content_)["notes"].push_back(text);
  save();
}

void findings::expect(bool holds, const std::string& otherwise) {
  if (!holds) {
    (*content_)["faults"].push_back(otherwise);
    save();
  }
}

void findings::at_most(const std::string& name, double value, double bound) {
  figure(name, value);
  expect(value <= bound, fmt::format("{} is {:.4g}, above {:.4g}", name, value, bound));
}

void findings::at_least(const std::string& name, double value, double bound) {
  figure(name, value);
  expect(value >= bound, fmt::format("{} is {:.4g}, below {:.4g}", name, value, bound));
}

int findings::conclude(void (*check)(findings&)) {
  std::string verdict = "passed";
  try {
    check(*this);
  } catch (const skipped& reason) {
    verdict = "skipped";
    note(reason.what());
  } catch (const std::exception& error) {
    expect(false, error.what());
  }
  const bool failed = content_->contains("faults");
  (*content_)["verdict"] = failed ? "failed" : verdict;
  save();
  return failed ? 1 : 0;
}

void findings::save() const {
  const auto draft = folder_ / "findings.draft";
  std::ofstream(draft) << content_->dump(-1, ' ', false, ordered_json::error_handler_t::replace);
  rename(draft, folder_ / file_name);
}

double quantile(std::vector<double> samples, double fraction) {
  if (samples.empty()) {
    throw std::runtime_error("nothing was measured");
  }
  std::sort(samples.begin(), samples.end());
  return samples[std::max(1.0, std::ceil(fraction * samples.size())) - 1];
}

}  // namespace spillway::gpu_check
