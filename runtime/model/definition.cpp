#include "runtime/model/definition.hpp"

#include <fmt/format.h>
#include <sodium/crypto_generichash.h>

#include <algorithm>
#include <array>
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

/// Of "stages.NAME.with.OPTION". Empty for any other key.
std::string_view option_in(std::string_view key) {
  key.remove_prefix(key.find('.', key.find('.') + 1) + 1);
  return key.starts_with("with.") ? key.substr(5) : std::string_view();
}

bool is_digest(const std::string& value) { return value.starts_with('#'); }

/// Text that is too long to be a mere word is kept as a digest, since it may be a secret by any
/// name.
bool is_long_text(const std::string& spelt) {
  return spelt.size() >= 10 && (spelt.starts_with('"') || spelt.starts_with("0x"));
}

void flatten(pipeline_definition& to, const std::string& key, const setting& value) {
  if (!value.is_table() && !value.is_list()) {
    if (const auto kept = without_secrets(option_in(key), spell(value.value()))) {
      to[key] = *kept;
    }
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

std::optional<std::string> without_secrets(std::string_view name, const std::string& spelt) {
  const bool is_text = spelt.starts_with('"');
  const std::string value = is_text ? spelt.substr(1, spelt.size() - 2) : spelt;
  if (spelt != "true" && spelt != "false" &&
      is_secret(name, value, is_text || spelt.starts_with("0x"))) {
    return std::nullopt;
  }
  if (!is_long_text(spelt)) {
    return spelt;
  }
  secret_list inside;
  inside.add(name, value);
  const std::string rest = inside.redact(spelt);
  std::array<unsigned char, crypto_generichash_BYTES_MIN> digest{};
  crypto_generichash(digest.data(), digest.size(),
                     reinterpret_cast<const unsigned char*>(rest.data()), rest.size(), nullptr, 0);
  return fmt::format("#{:02x}", fmt::join(digest, ""));
}

pipeline_definition without_secrets(const pipeline_definition& recorded,
                                    const pipeline_definition& present) {
  pipeline_definition all;
  for (const auto& [key, value] : recorded) {
    const bool is_path = present.contains(key) && is_long_text(present.at(key));
    const bool stays =
        option_in(key).empty() || is_path || (present.contains(key) && present.at(key) == value);
    if (const auto kept = stays ? value : without_secrets(option_in(key), value)) {
      all[key] = *kept;
    }
  }
  return all;
}

pipeline_definition define_header(const setting& header) {
  const setting* seed = header.find("seed");
  return seed != nullptr ? pipeline_definition{{"pipeline.seed", spell(seed->value())}}
                         : pipeline_definition();
}

void define_stage(pipeline_definition& to, const stage_entry& stage,
                  const std::vector<std::string>& input_paths, const place& document) {
  const std::string prefix = "stages." + stage.table->key() + '.';
  const auto uses = stage.find("uses");
  to[prefix + "uses"] = uses ? in_quotes(uses->text()) : "a stage of the program";
  for (const char* key : {"from", "follows", "asks", "gather", "key"}) {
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
  if (const setting* with = stage.table->find("with"); with != nullptr && !stage.is_helper) {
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

std::vector<definition_change> changes_between(const pipeline_definition& before,
                                               const pipeline_definition& after) {
  const auto value_in = [](const pipeline_definition& settings, const std::string& key) {
    return settings.contains(key) ? settings.at(key) : "not set";
  };
  pipeline_definition either = before;
  either.insert(after.begin(), after.end());
  std::vector<definition_change> changes;
  for (const auto& [key, value] : either) {
    const std::string was = value_in(before, key);
    const std::string is = value_in(after, key);
    if (was != is) {
      changes.push_back(
          {is_digest(was) || is_digest(is)
               ? key + " has changed"
               : fmt::format("{} was {}, and is {}", key, shortened(was), shortened(is)),
           key.starts_with("stages.") && option_in(key).empty() &&
               !(key.ends_with(".uses") && before.contains(key) && after.contains(key))});
    }
  }
  return changes;
}

std::string list_changes(const std::vector<definition_change>& changes) {
  constexpr std::size_t most_listed = 12;
  std::string lines;
  for (std::size_t position = 0; position < std::min(changes.size(), most_listed); ++position) {
    lines += fmt::format("  {}\n", changes[position].text);
  }
  return changes.size() > most_listed
             ? fmt::format("{}  and {} more\n", lines, changes.size() - most_listed)
             : lines;
}

}  // namespace spillway
