#include "runtime/scheduling/overflow_debts.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace spillway {
namespace {
using namespace std::chrono_literals;

constexpr duration term = 1s;
/// The most of a deadline stage's share that repayment is planned to take.
constexpr double claimable = 0.8;

duration borrowed_by(stage_id stage, const device_load& load) {
  duration borrowed = load.stages[stage].served;
  for (const std::vector<duration>& partition : load.owned) {
    borrowed -= partition[stage];
  }
  return borrowed;
}

}  // namespace

overflow_debts::overflow_debts(const device_info& device) {
  for (const stage_info& stage : device.stages) {
    const std::size_t reach = device.is_gpu ? device.partitions : stage.instances * stage.width;
    accounts_.push_back({stage.deadline.has_value(), static_cast<double>(reach)});
  }
}

void overflow_debts::update(const device_load& load, std::span<const stage_id> stages,
                            const share_ledger& ledger) {
  const duration passed = load.now - updated_at_;
  double deadline_shares = 0;
  double other_shares = 0;
  duration overflow{};
  bool calm = true;
  for (const stage_id stage : stages) {
    if (accounts_[stage].has_deadline) {
      deadline_shares += ledger.share(stage);
      const duration borrowed = borrowed_by(stage, load);
      overflow += borrowed - std::exchange(accounts_[stage].borrowed, borrowed);
      calm = calm && !load.stages[stage].has_work;
    } else {
      other_shares += ledger.share(stage);
    }
  }
  calm_at_ = calm || was_calm_ ? load.now : calm_at_;
  was_calm_ = calm;
  // A backlog that outlasts the term or its loan is no burst: lending would only shift its waiting.
  in_burst_ = calm_at_ == load.now || (in_burst_ && !any_collects_ && load.now - calm_at_ < term);
  any_collects_ = false;

  const double fading = std::exp(-to_seconds(passed));
  for (const stage_id stage : stages) {
    account& own = accounts_[stage];
    const double share = ledger.share(stage);
    const duration served = load.stages[stage].served - own.served;
    own.served += served;
    own.recent_use = own.recent_use * fading + to_seconds(served);
    if (own.has_deadline) {
      continue;
    }
    if (own.owed == 0ns) {
      own.owed_since = updated_at_;
    }
    // Only what the overflow can have cost it: it may fall short for reasons of its own.
    own.shortfall += scaled(passed, share) - served;
    own.overflow += overflow;
    own.owed = std::min(own.shortfall, own.overflow);
    const duration age = load.now - own.owed_since;
    if (own.owed <= 0ns || !load.stages[stage].has_work || age > 2 * term) {
      own.owed = own.shortfall = own.overflow = 0ns;
    }
    const double reach = std::max(own.reach, own.recent_use);
    const double spare =
        std::min(claimable * deadline_shares * share / other_shares, reach - share);
    const duration repayable = scaled(own.owed == 0ns ? term : term - age, spare);
    own.can_wait = own.owed + scaled(2 * policy_interval, share) < repayable;
    own.collects = own.owed > 0ns && own.owed >= repayable;
    any_collects_ = any_collects_ || own.collects;
  }
  updated_at_ = load.now;
}

}  // namespace spillway
