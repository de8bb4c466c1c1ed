#include "benchmarks/gpu_check/layout.hpp"

#include <cstdlib>

namespace spillway::gpu_check {
namespace {

namespace fs = std::filesystem;

const char* bundle() { return std::getenv("SPILLWAY_BUNDLE"); }

}  // namespace

fs::path source_path(std::string_view relative) {
  return fs::path(bundle() != nullptr ? bundle() : SPILLWAY_SOURCE_DIR) / relative;
}

fs::path built_path(std::string_view relative) {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / relative;
}

fs::path photo_folder() {
  return bundle() != nullptr ? source_path("photos") : "/usr/share/backgrounds";
}

}  // namespace spillway::gpu_check
