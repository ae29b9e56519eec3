// Who does the NIC's work: a thread that sleeps while there is none, and any thread that polls an
// empty CQ, which would otherwise spin on a core that the NIC thread needs.
#include "objects.hpp"

#include <algorithm>
#include <unistd.h>

namespace cxi {
namespace {

constexpr size_t turns_per_poll = 4;
constexpr useconds_t nap_while_helped = 200;

void take_news(Endpoint &endpoint) {
  if (endpoint.rnr) take_arrivals(endpoint);
  else if (endpoint.receiving() && has_flow_events(endpoint)) endpoint.rx_cq->fire();
  if (Time until = port_at(endpoint.name).retried_until; until && until > now()) host().next_retry = 0;
}

void take_all_news() {
  for (unsigned nic = 0; nic < nic_count; nic++) {
    unsigned first = 0;
    for (Word &word : self().news[nic]) {
      for (uint64_t ports = word ? word.exchange(0) : 0; ports; ports &= ports - 1)
        if (Endpoint *endpoint = host().by_port[nic][first + __builtin_ctzll(ports)]) take_news(*endpoint);
      first += 64;
    }
  }
}

// Moves the endpoint's next turn forward to `due`.
void book_turn(Endpoint &endpoint, Time due) {
  auto &turns = host().turns;
  if (endpoint.closing || due == never || (endpoint.turn && (*endpoint.turn)->first <= due)) return;
  if (endpoint.turn) turns.erase(*endpoint.turn);
  endpoint.turn = turns.emplace(due, &endpoint);
}

Time next_turn() { return host().turns.empty() ? never : host().turns.begin()->first; }

// Gives up to `most` endpoints a turn, and says when there will be more to do.
Time step(Lock &lock, size_t most) {
  Host &state = host();
  state.stepping = true;
  empty_inbox();
  take_all_news();
  for (size_t turns = std::min(most, state.turns.size()); turns && next_turn() <= now(); turns--) {
    Endpoint &endpoint = *state.turns.extract(state.turns.begin()).mapped();
    endpoint.turn.reset();
    state.advancing = &endpoint;
    Time due = advance(endpoint, lock);
    state.advancing = nullptr;
    // One that is still busy goes behind the others.
    if (has_work(endpoint)) book_turn(endpoint, std::max(due, now()));
  }
  Time due = tend_late_packets(lock);
  state.stepping = false;
  state.changed.notify_all();
  return std::min(due, next_turn());
}

void sleep_until(uint32_t doorbell, Time due) {
  self().asleep = 1;
  futex_wait(self().doorbell, doorbell, due);
  self().asleep = 0;
}

void *run_nic(void *) {
  Host &state = host();
  pthread_setname_np(pthread_self(), "sim-cxi");
  pthread_mutex_lock(&self().heartbeat);
  Lock lock(state.mutex);
  state.changed.notify_all();
  while (!state.stopping) {
    uint32_t doorbell = self().doorbell;
    bool helped = state.stepping;
    Time due = helped ? 0 : step(lock, SIZE_MAX);
    state.asleep_until = due;
    lock.unlock();
    if (helped) usleep(nap_while_helped);
    else if (due > now()) sleep_until(doorbell, due);
    lock.lock();
  }
  pthread_mutex_unlock(&self().heartbeat);
  return nullptr;
}

} // namespace

void start_nic_thread() {
  Host &state = host();
  std::lock_guard one_at_a_time(state.thread_mutex);
  if (state.thread_users++) return;
  Lock lock(state.mutex);
  state.stopping = false;
  state.thread = start_thread(run_nic);
  state.changed.wait(lock, [] { return self().running(); });
}

void stop_nic_thread() {
  Host &state = host();
  std::lock_guard one_at_a_time(state.thread_mutex);
  if (--state.thread_users) return;
  {
    Lock lock(state.mutex);
    state.stopping = true;
    self().wake();
  }
  pthread_join(state.thread, nullptr);
}

void schedule(Endpoint &endpoint) {
  if (endpoint.closing) return;
  book_turn(endpoint, now());
  self().wake();
}

void unschedule(Endpoint &endpoint, Lock &lock) {
  Host &state = host();
  endpoint.closing = true;
  if (endpoint.turn) state.turns.erase(*endpoint.turn);
  state.changed.wait(lock, [&] { return state.advancing != &endpoint; });
  // Writes that have completed are the target's already, and must still land.
  if (endpoint.landings.empty()) return;
  state.changed.wait(lock, [&] { return !state.stepping; });
  state.stepping = true;
  land_all(endpoint, lock);
  state.stepping = false;
  state.changed.notify_all();
}

void help_nic(Lock &lock) {
  Host &state = host();
  if (state.stepping || (next_turn() > now() && !self().has_letters)) return;
  // The NIC thread may be asleep until later than what is now due.
  if (step(lock, turns_per_poll) < state.asleep_until) self().wake();
}

} // namespace cxi
