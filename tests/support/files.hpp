#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace spillway::test {

std::filesystem::path source_dir();
std::filesystem::path binary_dir();
/// A path in the optional `shared` folder beside the checkout. Skip the test if it is absent.
std::filesystem::path shared_path(std::string_view relative);

std::string read_file(const std::filesystem::path& path);

/// A new, empty folder that is removed with this object.
class scratch_folder {
 public:
  scratch_folder();
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Creates the file, and the folders that lead to it.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view content) const;

 private:
  std::filesystem::path path_;
};

}  // namespace spillway::test
