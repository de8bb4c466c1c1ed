#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace spillway::gpu_check {

/// Thrown by a check that cannot be made on this machine.
class skipped : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What one check has found. Each call rewrites its file, so a crash or a hang loses nothing.
class findings {
 public:
  static constexpr const char* file_name = "findings.json";

  findings(std::filesystem::path folder, bool quick);
  ~findings();

  /// An empty folder for the check's own use.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// `usual`, or `brief` in quick mode.
  template <class T>
  [[nodiscard]] T effort(T usual, T brief) const {
    return quick_ ? brief : usual;
  }

  /// Figures are shown in the table.
  void figure(const std::string& name, double value);
  void figure(const std::string& name, const std::string& value);
  /// Details are only in the result file.
  void detail(const std::string& name, const nlohmann::json& value);
  /// Says how far the verdict reaches.
  void note(const std::string& text);

  /// These fail the check, and let it go on.
  void expect(bool holds, const std::string& otherwise);
  void at_most(const std::string& name, double value, double bound);
  void at_least(const std::string& name, double value, double bound);

  /// Runs `check`, and records how it ended. Returns an exit status.
  int conclude(void (*check)(findings&));

 private:
  void save() const;

  std::filesystem::path folder_;
  bool quick_;
  std::unique_ptr<nlohmann::ordered_json> content_;
};

/// The smallest of `samples` that at least `fraction` of them do not exceed.
double quantile(std::vector<double> samples, double fraction);

}  // namespace spillway::gpu_check
