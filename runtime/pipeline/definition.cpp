#include "runtime/pipeline/definition.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace spillway {
namespace {

namespace fs = std::filesystem;

std::string in_quotes(std::string_view text) { return fmt::format("\"{}\"", text); }

/// 4 and 4.0 are spelt alike, as a stage reads them alike.
std::string spell(const setting::scalar& value) {
  return std::visit(
      []<class T>(const T& held) -> std::string {
        if constexpr (std::is_same_v<T, std::nullptr_t>) {
          return "null";
        } else if constexpr (std::is_same_v<T, std::string>) {
          return in_quotes(held);
        } else if constexpr (std::is_same_v<T, std::vector<std::uint8_t>>) {
          return fmt::format("0x{:02x}", fmt::join(held, ""));
        } else {
          return fmt::to_string(held);
        }
      },
      value);
}

void flatten(pipeline_definition& to, const std::string& key, const setting& value) {
  if (!value.is_table() && !value.is_list()) {
    to[key] = spell(value.value());
  }
  for (std::size_t position = 0; const setting& child : value.children()) {
    flatten(to, value.is_table() ? key + '.' + child.key() : fmt::format("{}[{}]", key, position++),
            child);
  }
}

/// The same from any working directory, and after the pipeline has moved with its inputs.
std::string spell_path(const setting& value, const place& document) {
  const setting_reader reader(value, "a path");
  const fs::path written = reader.text();
  const fs::path resolved = reader.input_path();
  if (written.is_relative() && resolved == document.resolve(written)) {
    return written.lexically_normal();
  }
  const fs::path from_document =
      resolved.lexically_normal().lexically_relative(document.resolve(""));
  const bool is_beneath = !from_document.empty() && *from_document.begin() != "..";
  return is_beneath ? from_document : resolved.lexically_normal();
}

std::string shortened(const std::string& value) {
  constexpr std::size_t most_bytes = 200;
  return value.size() <= most_bytes ? value : value.substr(0, most_bytes) + "...";
}

}  // namespace

void define_stage(pipeline_definition& to, const stage_entry& stage,
                  const std::vector<std::string>& input_paths, const place& document) {
  const std::string prefix = "stages." + stage.table->key() + '.';
  const auto uses = stage.find("uses");
  to[prefix + "uses"] = uses ? in_quotes(uses->text()) : "a stage of the program";
  for (const char* key : {"from", "follows", "gather", "key"}) {
    std::set<std::string> names;
    if (const auto value = stage.find(key)) {
      for (const setting_reader& item : value->items()) {
        names.insert(in_quotes(item.text()));
      }
    }
    if (!names.empty()) {
      to[prefix + key] = fmt::to_string(fmt::join(names, ", "));
    }
  }
  if (stage.planned.ordered) {
    to[prefix + "ordered"] = "true";
  }
  if (stage.planned.replicated) {
    to[prefix + "replicas"] = fmt::to_string(stage.planned.replicas);
  }
  if (const setting* with = stage.table->find("with")) {
    for (const setting& option : with->children()) {
      const std::string key = prefix + "with." + option.key();
      if (std::ranges::count(input_paths, option.key()) > 0) {
        to[key] = in_quotes(spell_path(option, document));
      } else {
        flatten(to, key, option);
      }
    }
  }
}

std::string list_changes(const pipeline_definition& before, const pipeline_definition& after) {
  constexpr std::size_t most_listed = 12;
  const auto value_in = [](const pipeline_definition& settings, const std::string& key) {
    return settings.contains(key) ? settings.at(key) : "not set";
  };
  pipeline_definition either = before;
  either.insert(after.begin(), after.end());
  std::string lines;
  std::size_t changes = 0;
  for (const auto& [key, value] : either) {
    const std::string was = value_in(before, key);
    const std::string is = value_in(after, key);
    if (was != is && ++changes <= most_listed) {
      lines += fmt::format("  {} was {}, and is {}\n", key, shortened(was), shortened(is));
    }
  }
  return changes > most_listed ? fmt::format("{}  and {} more\n", lines, changes - most_listed)
                               : lines;
}

}  // namespace spillway
