#pragma once

#include <stdexcept>
#include <string>

// Failures of a step for which its own tasks are not simply to blame.
namespace spillway {

/// No further try on this instance could mend it.
class instance_lost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The step has mishandled its batch as a whole, so a task that ran alone would hide the mistake.
class batch_mistake : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Any of the steps that the instance had deferred may have caused it just as well.
class failure_in_company : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Why the inputs of a step that has used up its tries are skipped.
struct skip_reason {
  std::string cause;
  /// The step said that its input was wrong.
  bool blames_input = false;

  /// For a caller or an asker. A traceback follows the first line, and is not for them.
  [[nodiscard]] std::string in_words(const std::string& stage) const {
    return "stage \"" + stage + "\" failed: " + cause.substr(0, cause.find('\n'));
  }
};

}  // namespace spillway
