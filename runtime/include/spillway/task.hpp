#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <spillway/tensor.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace spillway {

using json = nlohmann::json;

namespace detail {
struct task_content;
struct lineage;
struct task_access;
}  // namespace detail

/// What flows between stages: named tensors and JSON fields. Copies are cheap, and a change to
/// one is never seen in another.
class task {
 public:
  task() = default;
  /// `fields` is a JSON object.
  explicit task(json fields);

  /// The source and position, then each stage and output ordinal since: "photos.3.tiles.17".
  /// Unique in a run, and empty until the task is emitted.
  [[nodiscard]] std::string id() const;
  /// The position at its source, from 0.
  [[nodiscard]] std::uint64_t index() const;
  /// The stage that emitted it.
  [[nodiscard]] std::string_view sender() const;

  [[nodiscard]] const json& fields() const;
  /// Throws std::out_of_range, naming the fields that exist, if there is none of this name.
  [[nodiscard]] const json& field(std::string_view name) const;
  task& set_field(const std::string& name, json value);
  task& remove_field(const std::string& name);

  [[nodiscard]] std::span<const std::pair<std::string, spillway::tensor>> tensors() const;
  [[nodiscard]] bool has_tensor(std::string_view name) const;
  /// Throws std::out_of_range, naming the tensors that exist, if there is none of this name.
  [[nodiscard]] const spillway::tensor& tensor(std::string_view name) const;
  task& set_tensor(std::string name, spillway::tensor value);

  /// A task with this one's fields and ancestry, and no tensors. In a step on a batch, this (or
  /// emitting the input itself) says which input an output comes from.
  [[nodiscard]] task derive() const;

 private:
  friend struct detail::task_access;
  detail::task_content& own_content();
  json& own_fields();

  std::shared_ptr<detail::task_content> content_;
  std::shared_ptr<const detail::lineage> lineage_;
};

/// The input of a step that takes several tasks: a `batch`, or the parts that `gather` collected.
using batch = std::vector<task>;

}  // namespace spillway
