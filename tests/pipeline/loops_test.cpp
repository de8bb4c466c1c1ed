#include <gmock/gmock.h>

#include "tests/pipeline/planning.hpp"

// What planning makes of `max_lag` and `asks`.
namespace spillway::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class loops : public planning {
 protected:
  static std::string loop(const std::string& follower, const std::string& leader = "") {
    return preamble + "act = {uses = 'pass', from = 'source', follows = 'learn'" + follower +
           "}\nlearn = {uses = 'batcher', from = 'act'" + leader + "}\n";
  }
  static std::string asking(const std::string& asked) {
    return preamble + "agent = {uses = 'pass', from = 'source', asks = 'tool'}\ntool = {" + asked +
           "}\n";
  }
};

TEST_F(loops, check_points_out_a_loop_with_no_bound) {
  EXPECT_THAT(explain(plan_file(loop(""))), HasSubstr("no bound"));
  EXPECT_THAT(explain(plan_file(loop(", max_lag = 1"))), Not(HasSubstr("no bound")));
}

TEST_F(loops, a_bound_that_cannot_be_kept_or_would_do_nothing_is_refused) {
  EXPECT_THAT(refusal(loop(", max_lag = -1")), HasSubstr("max_lag must be"));
  EXPECT_THAT(refusal(loop(", max_lag = 0", ", key = 'a'")), HasSubstr("`key` does not apply"));
  EXPECT_THAT(refusal(loop(", max_lag = 0", ", batch = {max = 4, wait = '1s'}")),
              HasSubstr("takes full batches"));
  EXPECT_THAT(refusal(preamble + "learn = {uses = 'pass', from = 'source'}\n"
                                 "act = {uses = 'pass', from = 'source', follows = 'learn', "
                                 "max_lag = 0}"),
              HasSubstr("this one's feed none"));
}

TEST_F(loops, asks_that_could_deadlock_are_refused) {
  EXPECT_EQ(refusal(asking("uses = 'pass'")), "(accepted)");
  EXPECT_THAT(refusal(asking("uses = 'pass', asks = 'agent'")), HasSubstr("could deadlock"));
  EXPECT_THAT(refusal(asking("uses = 'arrivals'")), HasSubstr("is a source"));
  EXPECT_THAT(refusal(asking("uses = 'batcher', batch = {min = 4, max = 4}")),
              HasSubstr("waits for full batches"));
  EXPECT_THAT(refusal(asking("uses = 'pass', when_full = 'drop_oldest'")),
              HasSubstr("drops tasks"));
  EXPECT_THAT(refusal(preamble + "tool = {uses = 'pass', from = 'source'}\n"
                                 "agent = {uses = 'pass', from = 'tool', asks = 'tool'}"),
              HasSubstr("could deadlock"));
}

}  // namespace
}  // namespace spillway::test
