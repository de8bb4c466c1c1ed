#include "runtime/pipeline/stage_catalog.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "gpu/library_folder.hpp"
#include "runtime/pipeline/suggestion.hpp"
#include "runtime/stages/built_in.hpp"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* entry_point = "spillway_plugin_1";

std::vector<fs::path> candidates_for(const setting_reader& entry) {
  const std::string name = entry.text();
  if (name.empty() || name.find('/') != std::string::npos || name.ends_with(".so")) {
    return {entry.input_path()};
  }
  const std::string file = fmt::format("lib{}.so", name);
  std::vector<fs::path> candidates{entry.raw().where().resolve(file)};
  const char* search_path = std::getenv("SPILLWAY_PLUGIN_PATH");
  std::istringstream folders(search_path != nullptr ? search_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) {
      candidates.push_back(fs::absolute(folder) / file);
    }
  }
  candidates.push_back(gpu::library_folder() / "spillway" / file);
  return candidates;
}

fs::path locate(const setting_reader& entry) {
  std::string tried;
  for (const fs::path& candidate : candidates_for(entry)) {
    if (std::error_code unreadable; fs::is_regular_file(candidate, unreadable)) {
      return candidate;
    }
    tried += "\n  " + candidate.string();
  }
  entry.refuse(
      fmt::format("names \"{}\", which was not found. Build it, give its path, or add its folder "
                  "to SPILLWAY_PLUGIN_PATH. Looked for:{}",
                  entry.text(), tried));
}

}  // namespace

stage_catalog::stage_catalog() {
  add_type("arrivals", arrivals_type());
  add_built_in_stages(*this);
}

void stage_catalog::load_plugin(const setting_reader& entry) {
  const fs::path file = files_.emplace_back(locate(entry));
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    entry.refuse(fmt::format("names \"{}\", which cannot be loaded: {}", entry.text(), dlerror()));
  }
  if (!libraries_.insert(library).second) {
    return;
  }
  auto* add_stages = reinterpret_cast<void (*)(registry&)>(dlsym(library, entry_point));
  if (add_stages == nullptr) {
    entry.refuse(
        fmt::format("names {}, which is no plug-in for this version of Spillway. Give it a "
                    "SPILLWAY_PLUGIN entry point and rebuild it.",
                    file.string()));
  }
  provider_ = file.string();
  try {
    add_stages(*this);
  } catch (const std::exception& error) {
    entry.refuse(fmt::format("names {}, which cannot add its stages: {}", provider_, error.what()));
  } catch (...) {
    entry.refuse(fmt::format("names {}, which threw while adding its stages", provider_));
  }
}

const detail::stage_type& stage_catalog::find(const setting_reader& uses) const {
  const std::string name = uses.text();
  if (const auto found = types_.find(name); found != types_.end()) {
    return found->second.type;
  }
  std::vector<std::string> known;
  known.reserve(types_.size());
  for (const auto& entry : types_) {
    known.push_back(entry.first);
  }
  uses.refuse(fmt::format("\"{}\", which is neither built in nor in one of the `plugins`. {}", name,
                          suggest(name, known)));
}

void stage_catalog::add_type(const std::string& name, detail::stage_type type) {
  const auto [found, is_new] = types_.try_emplace(name, provided_type{std::move(type), provider_});
  if (!is_new) {
    throw std::invalid_argument(
        fmt::format("there is a stage \"{}\" already, from {}. Rename one of them.", name,
                    found->second.provider));
  }
}

}  // namespace spillway
