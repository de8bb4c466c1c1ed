#include "deploy/membership/network.hpp"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <spillway/error.hpp>

namespace spillway::deploy {
namespace {

struct numeric_address {
  std::string host;
  std::string port;
};

numeric_address spell(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

numeric_address own_end_of(const descriptor& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof(address);
  checked(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length),
          "read a socket's address");
  return spell(reinterpret_cast<const sockaddr*>(&address));
}

using parsed_address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

parsed_address parse(const numeric_address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), address.port.c_str(), &hints, &found) != 0) {
    throw std::system_error(EINVAL, std::generic_category());
  }
  return {found, freeaddrinfo};
}

/// One for each address, with IPv4's first.
std::vector<network_interface> every_address() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<network_interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family ||
          (each->ifa_flags & IFF_RUNNING) == 0) {
        continue;
      }
      const std::string label = each->ifa_name;  // "eth0:1" is a second address of eth0.
      network_interface entry{label.substr(0, label.find(':')), spell(each->ifa_addr).host,
                              (each->ifa_flags & IFF_LOOPBACK) != 0};
      if (!entry.address.starts_with("fe80:")) {
        found.push_back(std::move(entry));
      }
    }
  }
  return found;
}

bool leads_to_containers(const network_interface& interface) {
  constexpr std::array prefixes{"docker", "virbr", "br-", "cni", "flannel", "lxcbr", "podman"};
  return std::ranges::any_of(
      prefixes, [&](const char* prefix) { return interface.name.starts_with(prefix); });
}

template <class Value>
void set_option(const descriptor& socket, int level, int name, const Value& value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

void limit_sending(const descriptor& socket, std::chrono::milliseconds limit) {
  set_option(socket, SOL_SOCKET, SO_SNDTIMEO,
             timeval{limit.count() / 1000, limit.count() % 1000 * 1000});
}

/// A host that vanishes says no goodbye, so the kernel is to notice within about half a minute.
descriptor watched(descriptor socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
  limit_sending(socket, std::chrono::seconds(30));
  return socket;
}

}  // namespace

std::vector<network_interface> usable_interfaces() {
  std::vector<network_interface> usable;
  for (network_interface& each : every_address()) {
    if (std::ranges::count(usable, each.name, &network_interface::name) == 0) {
      std::ifstream("/sys/class/net/" + each.name + "/speed") >> each.megabits_per_second;
      each.megabits_per_second = std::max(each.megabits_per_second, 0);
      usable.push_back(std::move(each));
    }
  }
  std::ranges::stable_sort(usable, std::greater(), &network_interface::megabits_per_second);
  return usable;
}

network_interface interface_named(const std::string& name) {
  std::vector<std::string> listed;
  for (const network_interface& each : usable_interfaces()) {
    if (each.name == name) {
      return each;
    }
    listed.push_back(fmt::format("{} ({})", each.name, each.address));
  }
  throw pipeline_error(
      fmt::format("--interface: this host has no network interface \"{}\" that is up and has an "
                  "address. It has {}.",
                  name, listed.empty() ? "none" : fmt::to_string(fmt::join(listed, ", "))));
}

network_interface loopback_interface() { return {"lo", "127.0.0.1", true}; }

std::vector<network_interface> outward_interfaces() {
  std::vector<network_interface> found = usable_interfaces();
  std::erase_if(found, [](const network_interface& each) {
    return each.is_loopback || leads_to_containers(each);
  });
  return found.empty() ? std::vector{loopback_interface()} : found;
}

listener listen_on(const network_interface& interface) {
  const parsed_address address = parse({interface.address, "0"});
  const std::string action = fmt::format("listen on {} ({})", interface.name, interface.address);
  descriptor made(
      checked(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), action));
  checked(bind(made.get(), address->ai_addr, address->ai_addrlen), action);
  checked(listen(made.get(), SOMAXCONN), action);
  const auto [host, port] = own_end_of(made);
  return {interface, std::move(made),
          (address->ai_family == AF_INET ? host : '[' + host + ']') + ':' + port};
}

std::optional<descriptor> accept_waiting(const listener& from) {
  const int accepted = accept4(from.socket.get(), nullptr, nullptr, SOCK_CLOEXEC);
  return accepted < 0 ? std::nullopt : std::optional(watched(descriptor(accepted)));
}

descriptor connect_to(const std::string& address, std::chrono::milliseconds patience) {
  const std::size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  const parsed_address target = parse({host, address.substr(colon + 1)});
  descriptor made(
      checked(socket(target->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"));
  limit_sending(made, patience);  // On Linux it bounds `connect` too.
  if (connect(made.get(), target->ai_addr, target->ai_addrlen) != 0) {
    throw std::system_error(errno == EINPROGRESS ? ETIMEDOUT : errno, std::generic_category());
  }
  return watched(std::move(made));
}

network_interface interface_of(const descriptor& socket) {
  const std::vector<network_interface> all = every_address();
  const auto found = std::ranges::find(all, own_end_of(socket).host, &network_interface::address);
  return found != all.end() ? *found : loopback_interface();
}

}  // namespace spillway::deploy
