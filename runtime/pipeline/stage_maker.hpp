#pragma once

#include <functional>
#include <memory>
#include <spillway/detail/stage_type.hpp>
#include <string>

#include "runtime/pipeline/setting.hpp"

namespace spillway {

/// Makes the instances of one stage from its `with` table. Copies share all that they need, and
/// nothing in them changes, so they may be called from any thread.
class stage_maker {
 public:
  stage_maker(const std::string& stage, detail::stage_type type, setting with);

  std::unique_ptr<detail::any_stage> operator()() const;

  /// Makes one instance, and refuses whatever goes wrong and any option that it did not ask for.
  /// Calls `read_path` with each option that it read as an input path, even then.
  void check(const std::function<void(const std::string& key)>& read_path) const;

  struct recipe;

 private:
  std::shared_ptr<const recipe> recipe_;
};

}  // namespace spillway
