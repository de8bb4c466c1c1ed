#include <fmt/format.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/terminal_text.hpp"
#include "gpu/device.hpp"

namespace spillway::cli {
namespace {

json gpu_as_json(const gpu::device& card) {
  json links = json::array();
  for (const auto& [kind, to, rate] : card.links) {
    links.push_back(
        {{"kind", kind}, {"to", to}, {"gigabytes_per_second", rate > 0 ? json(rate) : json()}});
  }
  return {{"kind", "gpu"},
          {"name", card.name},
          {"ordinal", card.ordinal},
          {"uuid", card.uuid},
          {"form", card.form},
          {"sm_count", card.sm_count},
          {"partitions", card.partitions},
          {"memory_bytes", card.memory_bytes},
          {"sharing", card.sharing},
          {"mps", card.mps},
          {"links", links}};
}

std::string devices_as_json(const gpu::device& host, const gpu::gpu_survey& survey) {
  json listing;
  listing["devices"].push_back({{"kind", "cpu"},
                                {"name", host.name},
                                {"cores", host.partitions.size()},
                                {"partitions", host.partitions},
                                {"memory_bytes", host.memory_bytes}});
  for (const gpu::device& card : survey.gpus) {
    listing["devices"].push_back(gpu_as_json(card));
  }
  if (!survey.why_none.empty()) {
    listing["why_no_gpu"] = survey.why_none;
  }
  return listing.dump(2, ' ', false, json::error_handler_t::replace) + '\n';
}

std::string memory_of(const gpu::device& described) {
  return fmt::format("{:.1f} GiB", static_cast<double>(described.memory_bytes) / (1 << 30));
}

/// A line for each kind and speed: "NVLink to gpu 1, gpu 2: 450 GB/s".
std::string links_as_text(const gpu::device& card, const std::vector<gpu::device>& all) {
  std::string text;
  for (auto link = card.links.begin(); link != card.links.end();) {
    const gpu::device_link& first = *link;
    std::vector<std::string> ends;
    for (; link != card.links.end() && link->kind == first.kind &&
           link->gigabytes_per_second == first.gigabytes_per_second;
         ++link) {
      const auto peer = std::ranges::find(all, link->to, &gpu::device::uuid);
      ends.push_back(peer == all.end() ? link->to : fmt::format("gpu {}", peer->ordinal));
    }
    text += fmt::format("       {} to {}", first.kind, fmt::join(ends, ", "));
    text += first.gigabytes_per_second > 0
                ? fmt::format(": {:.0f} GB/s\n", first.gigabytes_per_second)
                : "\n";
  }
  return text;
}

std::string devices_as_text(const gpu::device& host, const gpu::gpu_survey& survey) {
  std::string text = fmt::format("cpu    {}: {}, {}\n", host.name,
                                 counted(host.partitions.size(), "core"), memory_of(host));
  for (const gpu::device& card : survey.gpus) {
    text += fmt::format("gpu {:<2} {}: {} SMs, {}\n", card.ordinal, card.name, card.sm_count,
                        memory_of(card));
    text += fmt::format("       {} ({})\n", card.uuid, card.form);
    text += fmt::format("       shared by {}{}: {} of {} SMs\n", card.sharing,
                        card.mps ? ", under MPS" : "", counted(card.partitions.size(), "partition"),
                        fmt::join(card.partitions, " + "));
    text += links_as_text(card, survey.gpus);
  }
  if (!survey.why_none.empty()) {
    text += fmt::format("gpu    {}{}\n", survey.gpus.empty() ? "none: " : "", survey.why_none);
  }
  return printable_lines(text);
}

}  // namespace

int list_devices(bool as_json) {
  gpu::device host = gpu::host_device();
  std::ranges::sort(host.partitions);
  const gpu::gpu_survey survey = gpu::find_gpus();
  return print_result(as_json ? devices_as_json(host, survey) : devices_as_text(host, survey));
}

}  // namespace spillway::cli
