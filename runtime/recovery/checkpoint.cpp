#include "runtime/recovery/checkpoint.hpp"

namespace spillway {

void saved_stage::add_key(saved_instance instance) {
  if (!packed_keys.try_to_add(instance)) {
    instances.push_back(std::move(instance));
  }
}

void saved_stage::for_each_instance(const std::function<void(const saved_instance&)>& visit) const {
  for (const saved_instance& instance : instances) {
    visit(instance);
  }
  packed_keys.for_each(visit);
}

}  // namespace spillway
