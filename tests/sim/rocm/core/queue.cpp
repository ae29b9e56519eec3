#include "core/queue.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/cache.h"
#include "core/calls.h"

namespace sim {
namespace {

// One lock guards every queue, because queues wait for each other.
struct Scheduler {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::shared_ptr<Queue>> queues;
  bool created_queues_held = false;
};

Scheduler &scheduler() { return immortal<Scheduler>(); }

} // namespace

bool Mark::reached() const {
  std::lock_guard lock(scheduler().mutex);
  return !queue || queue->finished_ >= position;
}

void Mark::wait() const {
  std::unique_lock lock(scheduler().mutex);
  if (!queue || queue->finished_ >= position) return;
  queue->awaited_ = std::max(queue->awaited_, position);
  scheduler().changed.notify_all();
  scheduler().changed.wait(lock, [&] { return queue->finished_ >= position; });
}

// The scheduler is locked. A new stream gets the hardware queue with the fewest users.
Queue::Queue(Gpu gpu, Role role, int priority) : gpu(gpu), role(role), priority(priority) {
  int users[4] = {};
  for (auto &other : scheduler().queues)
    if (other->gpu == gpu && other->priority == priority && !other->closed_) users[other->hardware_queue_]++;
  hardware_queue_ = std::min_element(users, users + 4) - users;
}

std::shared_ptr<Queue> Queue::create(Gpu gpu, Role role, int priority) {
  std::lock_guard lock(scheduler().mutex);
  return scheduler().queues.emplace_back(std::make_shared<Queue>(gpu, role, priority));
}

std::shared_ptr<Queue> Queue::null_of(Gpu gpu) {
  std::lock_guard lock(scheduler().mutex);
  for (auto &queue : scheduler().queues)
    if (queue->gpu == gpu && queue->role == Role::Null) return queue;
  return scheduler().queues.emplace_back(std::make_shared<Queue>(gpu, Role::Null, 0));
}

void Queue::wait_for_all(Gpu gpu) {
  std::vector<Mark> ends;
  {
    std::lock_guard lock(scheduler().mutex);
    for (auto &queue : scheduler().queues)
      if (queue->gpu == gpu) ends.push_back({queue, queue->submitted_});
  }
  for (const Mark &end : ends) end.wait();
  system_fence(gpu);
}

void Queue::hold_all_created(bool held) {
  std::lock_guard lock(scheduler().mutex);
  scheduler().created_queues_held = held;
  scheduler().changed.notify_all();
}

Mark Queue::submit(Work work, const Mark &after) {
  if (capturing) return {};
  std::lock_guard lock(scheduler().mutex);
  std::vector<Mark> dependencies = work_ahead();
  if (after.queue) dependencies.push_back(after);
  return append(std::move(work), std::move(dependencies));
}

void Queue::run(Work work) {
  std::unique_lock lock(scheduler().mutex);
  std::vector<Mark> dependencies = work_ahead();
  if (finished_ != submitted_ || is_held() || !dependencies.empty()) {
    Mark done = append(std::move(work), std::move(dependencies));
    lock.unlock();
    return done.wait();
  }
  submitted_++;
  lock.unlock();
  work();
  lock.lock();
  finished_++;
  scheduler().changed.notify_all();
}

Mark Queue::end() {
  std::lock_guard lock(scheduler().mutex);
  std::vector<Mark> dependencies = implicit_dependencies();
  if (dependencies.empty()) return {shared_from_this(), submitted_};
  return append([] {}, std::move(dependencies));
}

void Queue::hold(bool held) {
  std::lock_guard lock(scheduler().mutex);
  held_ = held;
  scheduler().changed.notify_all();
}

void Queue::close() {
  std::lock_guard lock(scheduler().mutex);
  closed_ = true;
  held_ = false;
  if (!has_thread_) std::erase(scheduler().queues, shared_from_this());
  scheduler().changed.notify_all();
}

std::vector<Mark> Queue::implicit_dependencies() {
  std::vector<Mark> marks;
  if (role == Role::NonBlocking) return marks;
  Role counterpart = role == Role::Null ? Role::Blocking : Role::Null;
  for (auto &other : scheduler().queues)
    if (other->gpu == gpu && other->role == counterpart && other->finished_ != other->submitted_)
      marks.push_back({other, other->submitted_});
  return marks;
}

std::vector<Mark> Queue::work_ahead() {
  std::vector<Mark> marks = implicit_dependencies();
  for (auto &other : scheduler().queues) {
    bool is_neighbour = other->gpu == gpu && other->priority == priority && other->hardware_queue_ == hardware_queue_;
    if (is_neighbour && other.get() != this && other->finished_ != other->submitted_) marks.push_back({other, other->submitted_});
  }
  return marks;
}

Mark Queue::append(Work work, std::vector<Mark> after) {
  auto due = Clock::now() + std::chrono::microseconds(machine().stream_delay_us);
  waiting_.push_back({std::move(work), std::move(after), due});
  if (!has_thread_) start_thread();
  if (waiting_.size() == 1) scheduler().changed.notify_all();
  return {shared_from_this(), ++submitted_};
}

bool Queue::is_held() const { return held_ || (role != Role::Null && scheduler().created_queues_held); }

bool Queue::can_start() const {
  bool running_in_a_caller = finished_ + waiting_.size() != submitted_;
  if (waiting_.empty() || running_in_a_caller || is_held()) return false;
  const auto &after = waiting_.front().after;
  return std::all_of(after.begin(), after.end(), [](const Mark &mark) { return mark.queue->finished_ >= mark.position; });
}

// The thread blocks signals, so that those meant for the application reach its own threads.
void Queue::start_thread() {
  sigset_t blocked, original;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &blocked, &original);
  std::thread([queue = shared_from_this()] { queue->serve(); }).detach();
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
  has_thread_ = true;
}

void Queue::serve() {
  pthread_setname_np(pthread_self(), "sim-rocm-queue");
  std::unique_lock lock(scheduler().mutex);
  while (!closed_ || !waiting_.empty()) {
    if (!can_start()) {
      scheduler().changed.wait(lock);
    } else if (auto due = waiting_.front().due; awaited_ <= finished_ && Clock::now() < due) {
      scheduler().changed.wait_until(lock, due);
    } else {
      Work work = std::move(waiting_.front().work);
      waiting_.pop_front();
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      finished_++;
      scheduler().changed.notify_all();
    }
  }
  std::erase(scheduler().queues, shared_from_this());
}

} // namespace sim
