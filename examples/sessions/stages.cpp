#include <spillway/plugin.hpp>

namespace {
using spillway::task;
using std::chrono::nanoseconds;
using seconds = std::chrono::duration<double>;

seconds time_of(const task& event) { return seconds(event.field("time").get<double>()); }

/// Stands in for live traffic: lets each event go at its own time, `speed` times sooner.
class replay {
 public:
  explicit replay(const spillway::options& with) : speed_(with.get<double>("speed", 1)) {
    if (speed_ <= 0) {
      with.refuse("speed", "must be above 0");
    }
  }

  spillway::generator step(const task& event) {
    if (first_.fields().empty()) {
      first_.set_field("time", event.field("time"));
    }
    const seconds due = (time_of(event) - time_of(first_)) / speed_;
    co_yield spillway::wait_until{std::chrono::round<nanoseconds>(due)};
    co_yield event;
  }

  [[nodiscard]] task save() const { return first_; }
  void restore(const task& state) { first_ = state; }

 private:
  double speed_;
  task first_;
};

/// With `key = "user"`, each user who has a session open has an instance.
class sessions {
 public:
  explicit sessions(const spillway::options& with)
      : gap_(with.get<nanoseconds>("gap")), idle_(with.get<nanoseconds>("idle", gap_)) {}

  void step(const task& event, spillway::context& ctx) {
    // The events' own times decide, so the sessions are the same at any speed.
    if (is_open() && time_of(event) - last_seen() > gap_) {
      ctx.emit(std::exchange(session_, {}));
    }
    if (!is_open()) {
      session_ = task(event.fields()).set_field("views", 0);
    }
    session_.set_field("views", session_.field("views").get<int>() + 1);
    session_.set_field("seconds", (time_of(event) - time_of(session_)).count());
    ctx.set_timer(idle_);
  }

  /// The user has gone quiet. Retiring calls `finish`, and frees the instance.
  static void on_timer(spillway::context& ctx) { ctx.retire(); }

  /// Also called for the sessions that are open when the input ends.
  [[nodiscard]] task finish() const { return session_; }

  [[nodiscard]] task save() const { return session_; }
  void restore(const task& state) { session_ = state; }

 private:
  [[nodiscard]] bool is_open() const { return !session_.fields().empty(); }
  [[nodiscard]] seconds last_seen() const {
    return time_of(session_) + seconds(session_.field("seconds").get<double>());
  }

  nanoseconds gap_;
  nanoseconds idle_;
  /// The fields of its first event, with its `views` and `seconds` so far.
  task session_;
};

}  // namespace

SPILLWAY_PLUGIN(stages) {
  stages.add<replay>("replay");
  stages.add<sessions>("sessions");
}
