#pragma once

namespace spillway {

class context;

/// What is particular to an instance in a worker process.
class lives_in_worker {
 public:
  virtual ~lives_in_worker() = default;
  /// Puts the worker under the calling lane's generation. False if it has ended.
  virtual bool reattach() = 0;
  /// Kills the worker, unless other instances share it. That is no failure.
  virtual void discard() = 0;
  /// Destroys now the generators that were let go of, and not only at the next call.
  virtual void end_abandoned_work(context& ctx) = 0;
};

}  // namespace spillway
