#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <spillway/plugin.hpp>
#include <system_error>

#include "runtime/stages/built_in.hpp"

namespace spillway {
namespace {

namespace fs = std::filesystem;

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
  if (*path.begin() == "report.json" || *path.begin() == "nodes") {
    with.refuse("path", fmt::format("cannot use \"{}\", which the run writes itself. Choose "
                                    "another name.",
                                    path.begin()->string()));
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
  jsonl(const jsonl&) = delete;
  jsonl& operator=(const jsonl&) = delete;
  ~jsonl() {
    if (descriptor_ >= 0) {
      close(descriptor_);
    }
  }

  void start(context& ctx) {
    if (path_.is_absolute()) {
      std::error_code reported_by_open;
      fs::create_directories(path_.parent_path(), reported_by_open);
    } else {
      path_ = ctx.output_path(path_);
    }
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) {
      fail();
    }
    if (!fs::is_regular_file(path_)) {
      return;
    }
    // Two writers would overwrite each other's lines.
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw std::runtime_error(fmt::format(
          "another stage or run is writing {}. Give each its own path.", path_.string()));
    }
    if (ftruncate(descriptor_, 0) != 0) {
      fail();
    }
  }

  void step(const batch& inputs) {
    lines_.clear();
    for (const task& input : inputs) {
      append_line(input, lines_);
    }
    for (std::string_view left = lines_; !left.empty();) {
      const ssize_t written = write(descriptor_, left.data(), left.size());
      if (written >= 0) {
        left.remove_prefix(static_cast<std::size_t>(written));
      } else if (errno != EINTR) {
        fail();
      }
    }
  }

  /// A network file system may report a failed write only now.
  void finish() {
    if (close(std::exchange(descriptor_, -1)) != 0) {
      fail();
    }
  }

 private:
  [[noreturn]] void fail() const {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), "cannot write " + path_.string());
  }

  fs::path path_;
  int descriptor_ = -1;
  std::string lines_;
};

}  // namespace

void add_jsonl(registry& stages) { stages.add<jsonl>("jsonl"); }

}  // namespace spillway
