#pragma once

#include <functional>
#include <string>

#include "runtime/serving/link_frame.hpp"

namespace spillway {

/// Cuts what comes on a link into frames.
class frame_reader {
 public:
  using receiver = std::function<void(const link_frame&, std::string body)>;
  enum class outcome { some, nothing_yet, ended };

  /// Reads once, and hands on each frame that this completes.
  outcome read(int socket, const receiver& receive);

 private:
  std::string buffer_;
  std::string head_;
  link_frame frame_;
  std::string body_;
};

}  // namespace spillway
