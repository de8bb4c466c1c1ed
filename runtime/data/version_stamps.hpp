#pragma once

#include <cstdint>
#include <optional>
#include <spillway/task.hpp>
#include <string>

namespace spillway {

/// In which a follower's outputs have the version of each leader, by its name in `follows`.
inline constexpr const char* versions_field = "versions";

std::optional<std::uint64_t> stamp_of(const task& item, const std::string& leader);
/// Throws std::logic_error if the task has a field of that name for something else.
void set_stamp(task& item, const std::string& leader, std::uint64_t version);
/// Gives `item` each stamp of `other`, unless its own is older.
void take_older_stamps(task& item, const task& other);

}  // namespace spillway
