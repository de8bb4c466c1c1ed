#pragma once

#include <spillway/generator.hpp>

namespace spillway::detail {

struct generator_access {
  /// Null once the work is complete.
  static generator::handle coroutine_of(const generator& work) { return work.coroutine_; }
};

}  // namespace spillway::detail
