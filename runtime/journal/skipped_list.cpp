#include "runtime/journal/skipped_list.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

namespace spillway {
namespace fs = std::filesystem;

std::uint64_t skipped_list::append(const plan& planned, std::span<const skipped_task> tasks) const {
  const auto quoted = [](const std::string& text) {
    return json(text).dump(-1, ' ', false, json::error_handler_t::replace);
  };
  std::string lines;
  for (const skipped_task& each : tasks) {
    lines += "{\"stage\":" + quoted(planned.stages[each.stage].name) +
             ",\"id\":" + quoted(each.id) + ",\"index\":" + std::to_string(each.index) +
             ",\"cause\":" + quoted(each.cause) + "}\n";
  }
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> out(std::fopen(file_.c_str(), "ae"),
                                                            std::fclose);
  if (!out || std::fwrite(lines.data(), 1, lines.size(), out.get()) != lines.size() ||
      std::fflush(out.get()) != 0 || fdatasync(fileno(out.get())) != 0) {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), "cannot write " + file_.string());
  }
  return std::ftell(out.get());
}

void skipped_list::cut_back(std::uint64_t length) const {
  if (length == 0) {
    fs::remove(file_);
  } else if (fs::exists(file_) && fs::file_size(file_) > length) {
    fs::resize_file(file_, length);
  }
}

std::uint64_t skipped_list::count() const {
  std::ifstream lines(file_);
  return std::count(std::istreambuf_iterator<char>(lines), {}, '\n');
}

}  // namespace spillway
