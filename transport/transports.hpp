#pragma once

#include <string>
#include <vector>

namespace spillway::transport {

/// A way that UCX has of moving bytes on this host.
struct ucx_transport {
  /// Such as "tcp", "rc_mlx5" or "posix".
  std::string name;
  /// Such as "eth0" or "mlx5_0:1".
  std::string device;
  bool crosses_hosts = false;

  /// InfiniBand, RoCE or the like.
  [[nodiscard]] bool is_rdma() const { return crosses_hosts && name != "tcp"; }
};

std::vector<ucx_transport> find_transports();

/// UCX's NET_DEVICES for a node on these network interfaces: those, and every RDMA device. With
/// none, loopback alone.
std::string network_devices(const std::vector<std::string>& interfaces,
                            const std::vector<ucx_transport>& found);

}  // namespace spillway::transport
