#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <spillway/plugin.hpp>

#include "runtime/stages/built_in.hpp"
#include "runtime/stages/checksum.hpp"

namespace spillway {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

std::vector<std::string> files_in(const fs::path& folder, const options& with) {
  std::vector<std::string> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (!entry.path().filename().native().starts_with('.') && is_file(entry.path())) {
      paths.push_back(entry.path());
    }
  }
  if (error) {
    with.refuse("path", fmt::format("names {}, which cannot be read: {}", folder.string(),
                                    error.message()));
  }
  if (paths.empty()) {
    with.refuse("path",
                fmt::format("names {0}, which holds no files. For those in its sub-folders, "
                            "write a glob like {0}/*/*",
                            folder.string()));
  }
  return paths;
}

/// Only the end of `resolved` that the user wrote is a pattern, not the folder that it starts from.
std::string pattern_for(const std::string& resolved, const std::string& written) {
  const auto user_part =
      std::mismatch(resolved.rbegin(), resolved.rend(), written.rbegin(), written.rend())
          .first.base();
  std::string pattern;
  for (const char letter : std::string_view(resolved.begin(), user_part)) {
    if (std::string_view("*?[]{}\\").find(letter) != std::string_view::npos) {
      pattern += '\\';
    }
    pattern += letter;
  }
  return pattern.append(user_part, resolved.end());
}

std::vector<std::string> files_matching(const std::string& pattern) {
  glob_t matches{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&matches, &globfree);
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &matches) == 0) {
    std::copy_if(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc, std::back_inserter(paths),
                 is_file);
  }
  return paths;
}

class files {
 public:
  static inline const stage_traits traits{.only_waits = true};

  explicit files(const options& with) : written_(with.get<fs::path>("path")) {
    if (std::error_code unreadable; fs::is_directory(written_, unreadable)) {
      paths_ = files_in(written_, with);
    } else if (is_file(written_)) {
      paths_ = {written_.string()};
    } else {
      paths_ = files_matching(pattern_for(written_, with.get<std::string>("path")));
    }
    if (paths_.empty()) {
      with.refuse("path", fmt::format("matches no file or folder: {}", written_.string()));
    }
    std::ranges::sort(paths_);
    paths_.erase(std::unique(paths_.begin(), paths_.end()), paths_.end());
  }

  generator produce() {
    while (emitted_ < paths_.size()) {
      task next;
      next.set_field("path", advance());
      co_yield std::move(next);
    }
  }

  [[nodiscard]] task save() const {
    return task().set_field("emitted", emitted_).set_field("checksum", checksum_);
  }

  void restore(const task& state) {
    const std::size_t emitted = state.field("emitted");
    while (emitted_ < std::min(emitted, paths_.size())) {
      advance();
    }
    if (emitted_ != emitted || state.field("checksum") != checksum_) {
      throw std::runtime_error(fmt::format(
          "{}: the run had read the first {} of these files, and one has since been added, removed "
          "or renamed among those. Put them back as they were, or start a new run.",
          written_.string(), emitted));
    }
  }

 private:
  const std::string& advance() {
    const std::string& path = paths_[emitted_++];
    // Relative, so that the whole folder may move.
    checksum_ = checksum_of(fs::path(path).lexically_relative(written_).native() + '\0', checksum_);
    return path;
  }

  fs::path written_;
  std::vector<std::string> paths_;
  std::size_t emitted_ = 0;
  /// Of the names emitted.
  std::uint32_t checksum_ = 0;
};

}  // namespace

void add_files(registry& stages) { stages.add<files>("files"); }

}  // namespace spillway
