#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "deploy/descriptor.hpp"

// The host's network interfaces, and TCP between the lead and its agents.
namespace spillway::deploy {

struct network_interface {
  std::string name;
  /// IPv4, if it has one.
  std::string address;
  bool is_loopback = false;
  /// Zero if unknown.
  int megabits_per_second = 0;
};

/// Those that are up and have an address, the fastest first.
std::vector<network_interface> usable_interfaces();
/// Throws a pipeline_error that lists the usable ones.
network_interface interface_named(const std::string& name);
/// Those that may lead to other hosts, or else loopback.
std::vector<network_interface> outward_interfaces();
network_interface loopback_interface();

struct listener {
  network_interface on;
  descriptor socket;
  /// HOST:PORT.
  std::string address;
};

/// On a port that the OS chooses.
listener listen_on(const network_interface& interface);
/// Never waits.
std::optional<descriptor> accept_waiting(const listener& from);
/// `address` is numeric. Throws std::system_error.
descriptor connect_to(const std::string& address, std::chrono::milliseconds patience);
/// The one that a connected socket goes through.
network_interface interface_of(const descriptor& socket);

}  // namespace spillway::deploy
