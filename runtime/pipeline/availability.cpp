#include "runtime/pipeline/availability.hpp"

#include <fmt/format.h>

#include <array>

namespace spillway {
namespace {

enum class form { any, text, text_prefix };

struct unavailable {
  std::string_view key;
  form written = form::any;
  std::string_view text = {};
  std::string_view advice = "Remove it.";
};

constexpr auto unavailable_settings = std::to_array<unavailable>({

    {"uses", form::text_prefix, "python:", "Write the stage in C++, as a plug-in."},
});

bool matches(const unavailable& entry, std::string_view text) {
  switch (entry.written) {
    case form::text:
      return text == entry.text;
    case form::text_prefix:
      return text.starts_with(entry.text);
    default:
      return true;
  }
}

}  // namespace

void refuse_unavailable(const setting& table, std::string_view owner) {
  for (const unavailable& entry : unavailable_settings) {
    const setting* value = table.find(entry.key);
    if (value == nullptr) {
      continue;
    }
    const auto* held = std::get_if<std::string>(&value->value());
    const std::string_view text = held != nullptr ? *held : std::string_view();
    if (matches(entry, text)) {
      const std::string detail = entry.text.empty() ? "" : fmt::format(" = \"{}\"", text);
      value->where().refuse(fmt::format("{}{}{} is not available in this version. {}", owner,
                                        entry.key, detail, entry.advice));
    }
  }
}

}  // namespace spillway
