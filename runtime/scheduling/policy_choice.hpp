#pragma once

#include <optional>
#include <spillway/detail/policy_type.hpp>
#include <spillway/error.hpp>
#include <string>

#include "runtime/pipeline/option_source.hpp"
#include "runtime/pipeline/plan.hpp"
#include "runtime/pipeline/setting_reader.hpp"

namespace spillway {

/// A policy has thrown, or has made a decision that was refused.
class policy_fault : public run_error {
 public:
  policy_fault(const std::string& policy_name, const std::string& what_it_did)
      : run_error("the policy \"" + policy_name + "\" " + what_it_did) {}

  static policy_fault broke(const std::string& policy_name, const std::string& rule,
                            const std::string& how) {
    return {policy_name, "broke the rule that " + rule + ": " + how};
  }
};

/// A policy of any kind, found and with its options.
struct chosen_policy {
  std::string name;
  detail::policy_type type;
  option_source with;
  /// Empty for a built-in one.
  std::filesystem::path library = {};
  /// Set for one in Python: the user's modules that it needs.
  std::optional<std::vector<std::filesystem::path>> modules = {};

  [[nodiscard]] bool is_plugin() const { return !library.empty() || modules; }

  /// Makes a call into it, and names it in whatever that throws.
  template <class Call>
  auto ask(const char* call_name, Call call) const {
    try {
      return call();
    } catch (const policy_fault&) {
      throw;
    } catch (const std::exception& error) {
      throw policy_fault(name, std::string("threw in ") + call_name + ": " + error.what());
    } catch (...) {
      throw policy_fault(name, std::string("threw in ") + call_name);
    }
  }
};

/// What reports call the policy that is written so: "edf" for "build/libedf.so".
std::string policy_name(const std::string& written);

/// A built-in policy or a plug-in. `with` is its table of options, if it has one. Refuses a name
/// that is neither, and for all but a device's policy, wrong options.
chosen_policy find_policy(const setting_reader& name, const setting* with = nullptr);
/// The same, if it is a placement.
chosen_policy find_placement(const setting_reader& name, const setting* with = nullptr);

/// All the policies of one pipeline.
struct policy_choice {
  /// `header` is the `[pipeline]` table. Its `policy` may be of any kind, and the other kinds are
  /// then the usual ones.
  policy_choice(const setting& header, bool has_jobs);

  chosen_policy devices;
  chosen_policy jobs;
  std::optional<chosen_policy> placing;
  /// For the report.
  std::string name;
  /// Of those that are plug-ins, by the dotted key that names each.
  std::map<std::string, std::filesystem::path> libraries;
  /// Of those that are in Python.
  std::vector<std::filesystem::path> modules;
};

/// Makes the devices' policy once, to refuse wrong options before the run.
void check_device_policy(const plan& planned);

}  // namespace spillway
