#pragma once

#include <stdexcept>

namespace spillway {

/// A wrong pipeline, option or call, found before any task ran. The command exits with 2.
class pipeline_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A run that began and did not complete. The command exits with 1.
class run_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An allocation that the stage's `memory` or its device cannot meet. If a step on a batch lets
/// it out, the step is tried again on each half.
class out_of_memory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace spillway
