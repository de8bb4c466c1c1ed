#include "tests/support/files.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

namespace spillway::test {
namespace fs = std::filesystem;

namespace {

/// An unpacked GPU bundle stands for both the checkout and the build folder.
fs::path bundle_or(const char* folder) {
  const char* bundle = std::getenv("SPILLWAY_BUNDLE");
  return bundle != nullptr ? bundle : folder;
}

}  // namespace

fs::path source_dir() { return bundle_or(SPILLWAY_SOURCE_DIR); }
fs::path binary_dir() { return bundle_or(SPILLWAY_BINARY_DIR); }
fs::path shared_path(std::string_view relative) {
  return source_dir().parent_path() / "shared" / relative;
}

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

scratch_folder::scratch_folder() {
  std::string name = fs::temp_directory_path() / "spillway-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), name);
  }
  path_ = name;
}

scratch_folder::~scratch_folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path scratch_folder::write(const fs::path& name, std::string_view content) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace spillway::test
