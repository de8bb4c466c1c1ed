// NVML sees every GPU, whatever CUDA_VISIBLE_DEVICES says. Those with the word "nvlink" have 18
// links to a switch, or with "nvlink=N" four links straight to GPU N.

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "gpu/cuda/system.hpp"
#include "tests/gpu/stand_in/machine.hpp"

namespace spillway::stand_in {
namespace {

constexpr int success = 0;
constexpr int not_supported = 3;
constexpr int not_found = 6;

template <class Answer>
int answer(Answer* place, std::type_identity_t<Answer> value, bool supported = true) {
  if (supported) {
    *place = value;
  }
  return supported ? success : not_supported;
}

bool has_switch(const gpu* device) { return device->words.at("nvlink") == "nvlink"; }

int start() { return success; }

int by_uuid(const char* uuid, gpu** device) {
  const auto& installed = the_machine().installed;
  const auto found = std::ranges::find(installed, uuid, &gpu::uuid);
  return found == installed.end() ? not_found : answer(device, *found);
}

int by_bus_id(const char* bus_id, gpu** device) {
  return answer(device, the_machine().installed.at(std::stoi(bus_id)));
}

int parent(const gpu* instance, gpu** device) {
  static gpu card;
  return answer(device, &card, instance->has("mig"));
}

int virtualization(const gpu* device, unsigned* mode) {
  return answer(mode, device->has("vgpu") ? 2 : 0, !device->has("mig"));
}

/// A steady 100 W.
int energy(const gpu* device, unsigned long long* millijoules) {
  return answer(millijoules, clock::now().time_since_epoch() / std::chrono::microseconds(10),
                !device->has("mig") && !device->has("vgpu"));
}

int pcie_generation(const gpu* device, unsigned* generation) {
  return answer(generation, 5, !device->has("mig") && !device->has("vgpu"));
}

int pcie_width(const gpu* /*device*/, unsigned* lanes) { return answer(lanes, 16); }

int peer_status(const gpu* device, const gpu* peer, unsigned capability, unsigned* status) {
  const bool joined = device->has("nvlink") && peer->has("nvlink") &&
                      (has_switch(device) || device->number("nvlink", 0) == peer->index);
  return answer(status, joined ? 0 : 5, capability == 2);
}

int link_state(const gpu* device, unsigned link, unsigned* active) {
  return answer(active, has_switch(device) || link < 4 ? 1 : 0);
}

int link_version(const gpu* /*device*/, unsigned /*link*/, unsigned* version) {
  return answer(version, 6);
}

int far_end_type(const gpu* device, unsigned /*link*/, unsigned* type) {
  return answer(type, has_switch(device) ? 2 : 0);
}

int far_end_address(const gpu* device, unsigned /*link*/, char* pci_info) {
  constexpr int bus_id_offset = 36;
  std::snprintf(pci_info + bus_id_offset, 32, "%d", device->number("nvlink", 0));
  return success;
}

}  // namespace
}  // namespace spillway::stand_in

namespace spillway::gpu::cuda {

void* nvml_symbol(const char* name) {
  using namespace stand_in;
  const auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
  static const std::map<std::string, void*> functions{
      {"nvmlInit_v2", address(start)},
      {"nvmlDeviceGetHandleByUUID", address(by_uuid)},
      {"nvmlDeviceGetHandleByPciBusId_v2", address(by_bus_id)},
      {"nvmlDeviceGetDeviceHandleFromMigDeviceHandle", address(parent)},
      {"nvmlDeviceGetVirtualizationMode", address(virtualization)},
      {"nvmlDeviceGetTotalEnergyConsumption", address(energy)},
      {"nvmlDeviceGetMaxPcieLinkGeneration", address(pcie_generation)},
      {"nvmlDeviceGetCurrPcieLinkWidth", address(pcie_width)},
      {"nvmlDeviceGetP2PStatus", address(peer_status)},
      {"nvmlDeviceGetNvLinkState", address(link_state)},
      {"nvmlDeviceGetNvLinkVersion", address(link_version)},
      {"nvmlDeviceGetNvLinkRemoteDeviceType", address(far_end_type)},
      {"nvmlDeviceGetNvLinkRemotePciInfo_v2", address(far_end_address)}};
  const bool starting = std::string_view(name) == "nvmlInit_v2";  // Once a process, not a boot.
  return the_machine().host_has("no_nvml") && !starting ? nullptr : functions.at(name);
}

const char* infiniband_folder() {
  const char* const folder = std::getenv("SPILLWAY_CUDA_STAND_IN_INFINIBAND");
  return folder == nullptr ? "" : folder;
}

}  // namespace spillway::gpu::cuda
