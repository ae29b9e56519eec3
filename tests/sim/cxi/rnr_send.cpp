// Sends of FI_PROTO_CXI_RNR ("receiver not ready"). One goes straight into a posted receive, with no
// help from the receiver's process, or is refused. The provider tries it again while it is polled.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr size_t sends_per_turn = 32;
// Some sends are held up, so that later ones pass them.
constexpr unsigned detour_odds = 4;
constexpr Time usual_flight = 10 * microsecond, longest_detour = 200 * microsecond;

struct Choice {
  Posted *slot = nullptr;
  uint64_t state = UINT64_MAX;
};

// The oldest receive that matches. An untagged message or receive has tag 0, as cxi keeps no mark of it.
Choice choose_receive(const Op &op) {
  Choice oldest;
  Posted *slots = posted_at(op.access.target);
  for (uint64_t index = 0, end = port_at(op.access.target).slots_used; index < end; index++) {
    Posted &slot = slots[index];
    uint64_t state = slot.state;
    if (Posted::phase(state) != Posted::waiting || slot.region.endpoint != op.access.endpoint) continue;
    if (state < oldest.state && !((slot.tag ^ op.tag) & ~slot.ignore)) oldest = {&slot, state};
  }
  return oldest;
}

// Returns how the send ends.
Code fill(Endpoint &endpoint, const Op &op, Posted &slot, Ticket receive, uint64_t claim, Lock &lock) {
  Access access = op.access;
  access.write = true;
  Match match{Verdict::allowed, &slot.region, receive, slot.region.address};
  size_t length = std::min<size_t>(access.length, slot.region.length);
  lock.unlock();
  Copied copied = copy(access, match, 0, op.local, length);
  lock.lock();

  slot.envelope = envelope_of(endpoint, op, Envelope::eager);
  slot.envelope.code = copied == Copied::all ? Code::ok : Code::no_translation;
  slot.envelope.sequence = ++port_at(access.target).arrivals;
  if (!slot.state.compare_exchange_strong(claim, Posted::state_of(receive, Posted::filled))) {
    slot.state = 0;
    return Code::target_cancelled;
  }
  if (copied == Copied::revoked) return Code::target_cancelled;
  if (copied == Copied::peer_gone) return Code::no_port;
  if (copied != Copied::all) return Code::no_translation;
  count(self(), endpoint.nic(), message_bytes_out, length);
  count(holder(access.endpoint), access.target.nic_index(), message_bytes_in, length);
  return Code::ok;
}

Code deliver_or_refuse(Endpoint &endpoint, const Op &op, Lock &lock) {
  // A refusal is an event at the receiver too, and a full event queue refuses everything.
  if (!take_event_slot(port_at(op.access.target))) return Code::no_entry;
  uint64_t claim = Posted::state_of(new_ticket(), Posted::claimed);
  for (Choice choice; (choice = choose_receive(op)).slot;)
    if (choice.slot->state.compare_exchange_strong(choice.state, claim))
      return fill(endpoint, op, *choice.slot, Posted::ticket(choice.state), claim, lock);
  return Code::no_entry;
}

void transmit(Endpoint &endpoint, OpPtr op, Lock &lock) {
  if (!route(endpoint, op)) return;
  if (op->mapping && !op->mapping->allocated(op->buffer, op->access.length))
    broken(10, endpoint.nic(), "the buffer at %p was freed while its send was in flight", op->buffer);
  if (op->access.length > eager_capacity && !op->paid && choose_receive(*op).slot) {
    op->paid = op->access.length;
    Time due = book_link(endpoint, *op, op->paid);
    if (due > now()) return void(endpoint.flights.emplace(due, std::move(op)));
  }
  Code code = deliver_or_refuse(endpoint, *op, lock);
  announce(op->access.target, op->access.endpoint);
  if (code == Code::ok) return succeed(endpoint, std::move(op));
  if (code == Code::no_entry) count(self(), endpoint.nic(), refused_sends, 1);
  op->code = code;
  finish(endpoint, std::move(op));
}

} // namespace

void launch_send(Endpoint &endpoint, OpPtr op) {
  Random &random = endpoint.wire_random;
  Time flight = random.below(random.one_in(detour_odds) ? longest_detour : usual_flight);
  endpoint.flights.emplace(now() + flight, std::move(op));
}

Time land_sends(Endpoint &endpoint, Lock &lock) {
  auto &flights = endpoint.flights;
  for (size_t sent = 0; sent < sends_per_turn && !endpoint.closing; sent++) {
    Time due = flights.empty() ? never : flights.begin()->first;
    if (due > now()) return sent ? 0 : due;
    transmit(endpoint, std::move(flights.extract(flights.begin()).mapped()), lock);
  }
  return 0;
}

bool hold_for_retry(Endpoint &endpoint, OpPtr &op) {
  if (op->kind != Op::send || !endpoint.rnr || op->code != Code::no_entry || op->cancelled) return false;
  uint64_t step = std::min(op->retries, 4u);
  Time due = now() + (1 + 10 * step * step * step) * microsecond;
  if (due > op->last_retry) return false;
  op->retries++;
  endpoint.credits_used--;
  endpoint.retries.emplace(due, std::move(op));
  return true;
}

void retry_sends(Endpoint &endpoint) {
  auto &retries = endpoint.retries;
  while (!retries.empty() && retries.begin()->first <= now() && endpoint.credits_used < endpoint.tx.size) {
    OpPtr op = std::move(retries.extract(retries.begin()).mapped());
    endpoint.credits_used++;
    endpoint.started++;
    if (op->cancelled) {
      finish(endpoint, std::move(op));
      continue;
    }
    op->code = op->code_once_done = Code::ok;
    // It goes to whoever has the name by now.
    op->access.endpoint = op->paid = 0;
    launch_send(endpoint, std::move(op));
    schedule(endpoint);
  }
}

bool cancel_send(Endpoint &endpoint, void *context) {
  auto cancel = [&](const OpPtr &op) { return op && op->kind == Op::send && op->context == context && (op->cancelled = true); };
  auto second = [&](const auto &entry) { return cancel(entry.second); };
  return context && (std::ranges::any_of(endpoint.commands, cancel) || std::ranges::any_of(endpoint.flights, second) ||
                     std::ranges::any_of(endpoint.tx_events, cancel, &Event::op) || std::ranges::any_of(endpoint.retries, second));
}

} // namespace cxi
