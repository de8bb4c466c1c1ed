#pragma once

#include <optional>
#include <string>

namespace spillway::gpu::cuda {

/// A GPU or MIG instance as NVML knows it. NVML is optional, and so is each of its answers.
class nvml_device {
 public:
  /// `uuid` begins with "GPU-" or "MIG-".
  static std::optional<nvml_device> find(const std::string& uuid);

  /// The card that a MIG instance is part of.
  [[nodiscard]] std::optional<nvml_device> parent() const;
  [[nodiscard]] bool is_virtual() const;
  [[nodiscard]] std::optional<double> energy_joules() const;

  // Gigabytes a second in each direction, as the links are rated.
  /// Zero if unknown.
  [[nodiscard]] double pcie_rate() const;
  /// Nothing if no NVLink joins them.
  [[nodiscard]] std::optional<double> nvlink_rate(const nvml_device& peer) const;

 private:
  explicit nvml_device(void* handle) : handle_(handle) {}
  [[nodiscard]] bool link_leads_to(unsigned link, const nvml_device& peer) const;

  void* handle_;
};

}  // namespace spillway::gpu::cuda
