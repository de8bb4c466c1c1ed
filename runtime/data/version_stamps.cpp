#include "runtime/data/version_stamps.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace spillway {

std::optional<std::uint64_t> stamp_of(const task& item, const std::string& leader) {
  const auto versions = item.fields().find(versions_field);
  if (versions == item.fields().end()) {
    return std::nullopt;
  }
  const auto stamp = versions->find(leader);
  return stamp != versions->end() && stamp->is_number_integer()
             ? std::optional(stamp->get<std::uint64_t>())
             : std::nullopt;
}

void set_stamp(task& item, const std::string& leader, std::uint64_t version) {
  json versions = item.fields().value(versions_field, json::object());
  if (!versions.is_object()) {
    throw std::logic_error(
        R"(the field "versions" is where a follower's outputs are stamped: rename the task's own)");
  }
  versions[leader] = version;
  item.set_field(versions_field, std::move(versions));
}

void take_older_stamps(task& item, const task& other) {
  const json theirs = other.fields().value(versions_field, json::object());
  for (const auto& entry : theirs.items()) {
    if (const auto version = stamp_of(other, entry.key())) {
      set_stamp(item, entry.key(),
                std::min(*version, stamp_of(item, entry.key()).value_or(*version)));
    }
  }
}

}  // namespace spillway
