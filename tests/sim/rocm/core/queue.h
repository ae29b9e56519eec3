// An ordered queue of GPU work, run by a thread of its own. Work starts late unless somebody waits
// for it, so a client that forgets to wait sees old data.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "core/machine.h"

namespace sim {

class Queue;
using Work = std::function<void()>;

// A place in a queue, reached once all the work before it is done. The default is always reached.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t position = 0;

  bool reached() const;
  void wait() const;
};

class Queue : public std::enable_shared_from_this<Queue> {
public:
  // Work on a GPU's null queue and on its blocking queues is ordered; other queues run freely.
  enum class Role { Null, Blocking, NonBlocking };

  static std::shared_ptr<Queue> create(Gpu gpu, Role role, int priority = 0);
  static std::shared_ptr<Queue> null_of(Gpu gpu);
  // Ends with a fence at system scope.
  static void wait_for_all(Gpu gpu);
  static void hold_all_created(bool held);

  Queue(Gpu gpu, Role role, int priority);

  Mark submit(Work work, const Mark &after = {});
  // Like submit and wait, without the change of threads when nothing is in the way.
  void run(Work work);
  // The end of what was submitted so far, here and on the queues that this one is ordered with.
  Mark end();
  void hold(bool held);
  // The queue finishes its work, and then its thread ends.
  void close();

  const Gpu gpu;
  const Role role;
  const int priority;
  // Work for a queue that is being captured goes into a graph, which nothing ever launches.
  std::atomic<bool> capturing = false;

private:
  friend Mark;
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Work work;
    std::vector<Mark> after;
    Clock::time_point due;
  };

  std::vector<Mark> implicit_dependencies();
  // Those, and whatever else is on its hardware queue.
  std::vector<Mark> work_ahead();
  Mark append(Work work, std::vector<Mark> after);
  bool is_held() const;
  bool can_start() const;
  void start_thread();
  void serve();

  std::deque<Entry> waiting_;
  // HIP has four hardware queues for each priority, and streams that share one wait for each other.
  int hardware_queue_ = 0;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  uint64_t awaited_ = 0;
  bool has_thread_ = false;
  bool held_ = false;
  bool closed_ = false;
};

} // namespace sim
