#include <fmt/format.h>

#include <spillway/plugin.hpp>

#include "runtime/stages/built_in.hpp"
#include "runtime/stages/output_file.hpp"

namespace spillway {
namespace {

namespace fs = std::filesystem;

/// `path` is relative to the run folder.
bool is_reserved(const fs::path& path) {
  const std::string first = path.empty() ? "" : path.begin()->string();
  return first == "report.json" || first == "report.html" || first == "trace.json" ||
         first == "nodes" || first == "skipped.jsonl" || first.starts_with("journal.db");
}

std::string reserved_advice(const fs::path& path) {
  return fmt::format("cannot use \"{}\", which the run writes itself. Choose another name.",
                     path.begin()->string());
}

fs::path checked_path(const options& with) {
  const auto written = with.get<std::string>("path");
  if (written.starts_with("~/")) {
    return with.get<fs::path>("path");
  }
  fs::path path = fs::path(written).lexically_normal();
  if (!path.has_filename() || path == "." || written.find('\0') != std::string::npos) {
    with.refuse("path", "must name a file, like \"results.jsonl\"");
  }
  if (*path.begin() == "..") {
    with.refuse("path", "leaves the run folder. To write elsewhere, give an absolute path.");
  }
  if (is_reserved(path)) {
    with.refuse("path", reserved_advice(path));
  }
  return path.is_absolute() ? fs::path(written) : path;
}

std::string to_text(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

void append_line(const task& input, std::string& lines) {
  fmt::format_to(std::back_inserter(lines), R"({{"id":{},"index":{})", to_text(input.id()),
                 input.index());
  const json& fields = input.fields();
  for (const auto& [name, value] : fields.items()) {
    std::string key = name;
    if (name == "id" || name == "index") {
      while (fields.contains(key)) {
        key.insert(0, "fields.");
      }
    }
    fmt::format_to(std::back_inserter(lines), ",{}:{}", to_text(key), to_text(value));
  }
  lines += "}\n";
}

class jsonl {
 public:
  static inline const stage_traits traits{.only_waits = true, .writes_files = true, .batch = 256};

  explicit jsonl(const options& with) : path_(checked_path(with)) {}

  void start(context& ctx) {
    if (path_.is_absolute()) {
      std::error_code reported_by_open;
      const fs::path within = fs::relative(path_, ctx.output_path("."), reported_by_open);
      if (is_reserved(within)) {
        throw std::runtime_error("its `path` " + reserved_advice(within));
      }
      fs::create_directories(path_.parent_path(), reported_by_open);
    }
    file_.emplace(path_.is_absolute() ? path_ : ctx.output_path(path_));
    if (!ctx.is_restoring()) {
      file_->cut_back({});
    }
  }

  void step(const batch& inputs) {
    lines_.clear();
    for (const task& input : inputs) {
      append_line(input, lines_);
    }
    file_->append(lines_);
  }

  task save() {
    const output_file::mark end = file_->commit();
    return task().set_field("bytes", end.bytes).set_field("checksum", end.tail_checksum);
  }

  void restore(const task& state) {
    file_->cut_back({state.field("bytes"), state.field("checksum")});
  }

  void finish() { file_->commit(); }

 private:
  fs::path path_;
  std::optional<output_file> file_;
  std::string lines_;
};

}  // namespace

void add_jsonl(registry& stages) { stages.add<jsonl>("jsonl"); }

}  // namespace spillway
