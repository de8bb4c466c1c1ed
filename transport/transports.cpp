#include "transport/transports.hpp"

#include <fmt/format.h>
#include <uct/api/uct.h>

#include <set>
#include <span>

#include "transport/ucx_worker.hpp"

namespace spillway::transport {
namespace {

void add_transports(uct_component_h component, const char* domain_name,
                    std::vector<ucx_transport>& to) {
  uct_md_config_t* config = nullptr;
  check(uct_md_config_read(component, nullptr, nullptr, &config), "read its settings");
  uct_md_h domain = nullptr;
  const ucs_status_t opened = uct_md_open(component, domain_name, config, &domain);
  uct_config_release(config);
  if (opened != UCS_OK) {
    return;  // UCX passes over it too.
  }
  uct_tl_resource_desc_t* resources = nullptr;
  unsigned count = 0;
  if (uct_md_query_tl_resources(domain, &resources, &count) == UCS_OK) {
    for (const uct_tl_resource_desc_t& each : std::span(resources, count)) {
      to.push_back({each.tl_name, each.dev_name, each.dev_type == UCT_DEVICE_TYPE_NET});
    }
    uct_release_tl_resource_list(resources);
  }
  uct_md_close(domain);
}

}  // namespace

std::vector<ucx_transport> find_transports() {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  check(uct_query_components(&components, &count), "list its transports");
  const std::unique_ptr<uct_component_h, void (*)(uct_component_h*)> owner(
      components, uct_release_component_list);
  std::vector<ucx_transport> found;
  for (uct_component_h component : std::span(components, count)) {
    uct_component_attr_t about{.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    check(uct_component_query(component, &about), "list its transports");
    std::vector<uct_md_resource_desc_t> domains(about.md_resource_count);
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = domains.data();
    check(uct_component_query(component, &about), "list its transports");
    for (const uct_md_resource_desc_t& domain : domains) {
      add_transports(component, domain.md_name, found);
    }
  }
  return found;
}

std::string network_devices(const std::vector<std::string>& interfaces,
                            const std::vector<ucx_transport>& found) {
  if (interfaces.empty()) {
    return "lo";
  }
  std::set<std::string> devices(interfaces.begin(), interfaces.end());
  for (const ucx_transport& each : found) {
    if (each.is_rdma()) {
      devices.insert(each.device);
    }
  }
  return fmt::to_string(fmt::join(devices, ","));
}

}  // namespace spillway::transport
