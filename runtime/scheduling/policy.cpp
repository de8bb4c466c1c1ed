#include "runtime/scheduling/policy.hpp"

#include <spillway/error.hpp>

#include "runtime/scheduling/cascade_policy.hpp"
#include "runtime/scheduling/share_ledger.hpp"

namespace spillway {
namespace {

/// Each stage runs within its share, and nothing is lent.
class silo_policy final : public policy {
 public:
  silo_policy(const plan& planned, int rank, device_id device) : ledger_(planned, rank, device) {}

  std::vector<lease> decide(const device_load& load) override {
    ledger_.update(load);
    std::vector<lease> leases(load.owned.size());
    for (std::size_t partition = 0; partition < leases.size(); ++partition) {
      for (const share_ledger::slice& owned : ledger_.slices(partition)) {
        leases[partition].push_back({.stage = owned.stage,
                                     .rank = static_cast<int>(leases[partition].size()),
                                     .owned_limit = owned.limit});
      }
    }
    return leases;
  }

 private:
  share_ledger ledger_;
};

/// First come, first served, on every partition.
class shared_policy final : public policy {
 public:
  shared_policy(const plan& planned, int rank, device_id device) {
    for (const stage_id stage : stages_on_partitions(planned, rank, device)) {
      everyone_.push_back({.stage = stage});
    }
  }

  std::vector<lease> decide(const device_load& load) override {
    return {load.owned.size(), everyone_};
  }

 private:
  lease everyone_;
};

}  // namespace

std::vector<std::string> policy_names() { return {"cascade", "silo", "shared"}; }

std::unique_ptr<policy> make_policy(const plan& planned, int rank, device_id device) {
  if (planned.policy == "cascade") {
    return std::make_unique<cascade_policy>(planned, rank, device);
  }
  if (planned.policy == "silo") {
    return std::make_unique<silo_policy>(planned, rank, device);
  }
  if (planned.policy == "shared") {
    return std::make_unique<shared_policy>(planned, rank, device);
  }
  throw pipeline_error("there is no policy \"" + planned.policy + '"');
}

}  // namespace spillway
