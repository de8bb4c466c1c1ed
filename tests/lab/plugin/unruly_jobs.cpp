#include <spillway/job_policy.hpp>

namespace {

class unruly_jobs final : public spillway::job_policy {
 public:
  explicit unruly_jobs(const spillway::options& with) : how_(with.get<std::string>("how", "")) {}

  void admit(spillway::job_board& board) override {
    for (const spillway::job* each : board.jobs()) {
      if (how_ == "copy") {
        board.start(spillway::job(*each));
      } else if (how_ == "twice" && board.start(*each)) {
        board.start(*each);
      }
    }
  }

 private:
  std::string how_;
};

}  // namespace

SPILLWAY_POLICY(unruly_jobs)
