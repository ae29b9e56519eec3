// Messages between processes. A small one travels whole in the peer's inbox. Of a large one only
// an offer does; the receiver pulls the bytes after the match, and acknowledges.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr uint64_t overflow_capacity = 3 * (2 << 20);
constexpr uint64_t written = UINT64_MAX;
constexpr size_t send_reorder_window = 8, letters_per_turn = 32;
constexpr Time least_retry = 50 * microsecond, longest_retry = 10 * millisecond, offer_check_period = 50 * millisecond;

// False when the inbox is full. A writer that is suspended holds up only its own letter.
bool deliver(Envelope envelope, const char *payload) {
  Process &peer = holder(envelope.to);
  Inbox &inbox = peer.inbox();
  for (unsigned index = 0; index < inbox_size; index++) {
    uint64_t writer = inbox.writers[index];
    if (writer == written || held(writer) || !inbox.writers[index].compare_exchange_strong(writer, envelope.from)) continue;
    envelope.sequence = ++inbox.sequence;
    inbox.letters[index].envelope = envelope;
    if (envelope.kind == Envelope::eager) copy_local(inbox.letters[index].payload, payload, envelope.length);
    inbox.writers[index] = written;
    inbox.ready |= 1ull << index;
    peer.wake();
    return true;
  }
  return false;
}

// Each of these two takes the operation, unless flow control makes it wait.
void acknowledge(Endpoint &endpoint, OpPtr &op) {
  if (held(op->access.endpoint) && !deliver(envelope_of(endpoint, *op, Envelope::ack, op->access.key), nullptr)) return;
  complete_receive(endpoint, *op->receive, op->envelope, op->buffer, op->access.length, op->code);
  op.reset();
}

void send_letter(Endpoint &endpoint, OpPtr &op) {
  if (!route(endpoint, op) || port_at(op->access.target).unexpected_bytes > overflow_capacity) return;
  if (op->mapping && !op->mapping->allocated(op->buffer, op->access.length))
    broken(10, endpoint.nic(), "the buffer at %p was freed while its send was in flight", op->buffer);

  if (!op->rendezvous) {
    if (!deliver(envelope_of(endpoint, *op, Envelope::eager), op->local)) return;
    count(self(), endpoint.nic(), message_bytes_out, op->access.length);
    count(holder(op->access.endpoint), op->access.target.nic_index(), message_bytes_in, op->access.length);
    return succeed(endpoint, std::move(op));
  }
  if (!op->offered) {
    op->offer_key = key::message | new_ticket();
    op->offered = expose(endpoint.name, endpoint.ticket, op->offer_key, op->local, op->access.length, FI_REMOTE_READ);
  }
  if (op->offered && deliver(envelope_of(endpoint, *op, Envelope::offer, op->offer_key), nullptr)) {
    uint64_t key = op->offer_key;
    endpoint.offers[key] = std::move(op);
  }
}

void take_ack(Endpoint &endpoint, const Envelope &ack) {
  auto offer = endpoint.offers.extract(ack.key);
  if (!offer) return;
  if (ack.code == Code::ok) succeed(endpoint, std::move(offer.mapped()));
  else fail(endpoint, std::move(offer.mapped()), ack.code, 0);
  schedule(endpoint);
}

Time send_to_peer(Endpoint &endpoint, std::deque<OpPtr> &queue) {
  for (size_t sent = 0; sent < letters_per_turn && !queue.empty(); sent++) {
    // Acks are at the front, and wait for nothing.
    bool in_order = endpoint.tx.msg_order & FI_ORDER_SAS || queue.front()->kind == Op::pull;
    auto chosen = queue.begin() + (in_order ? 0 : endpoint.wire_random.below(std::min(queue.size(), send_reorder_window)));
    if ((*chosen)->kind == Op::pull) acknowledge(endpoint, *chosen);
    else send_letter(endpoint, *chosen);
    if (*chosen) return sent ? 0 : now() + std::clamp((now() - (*chosen)->posted) / 8, least_retry, longest_retry);
    queue.erase(chosen);
  }
  return 0;
}

} // namespace

Envelope envelope_of(const Endpoint &endpoint, const Op &op, Envelope::Kind kind, uint64_t key) {
  bool has_data = op.flags & FI_REMOTE_CQ_DATA, tagged = op.flags & FI_TAGGED;
  return {kind, 0, endpoint.ticket, op.access.endpoint, endpoint.name, op.access.length, key, op.data, op.tag, has_data, tagged, op.code};
}

Time send_letters(Endpoint &endpoint) {
  Time due = never;
  for (auto peer = endpoint.letters.begin(); peer != endpoint.letters.end();) {
    due = std::min(due, send_to_peer(endpoint, peer->second));
    peer = peer->second.empty() ? endpoint.letters.erase(peer) : std::next(peer);
  }
  return due;
}

// Fails the offers whose receiver is gone or cut off.
Time check_offers(Endpoint &endpoint) {
  if (endpoint.offers.empty()) return never;
  if (now() < endpoint.next_offer_check) return endpoint.next_offer_check;
  endpoint.next_offer_check = now() + offer_check_period;
  for (auto offer = endpoint.offers.begin(); offer != endpoint.offers.end();) {
    OpPtr &op = offer->second;
    // One round later, since the ack of a receiver that has just closed may be in the inbox.
    if (op->peer_missed && !route(endpoint, op)) {
      offer = endpoint.offers.erase(offer);
      continue;
    }
    const Access &access = op->access;
    op->peer_missed = !held(access.endpoint) || port_at(access.target).endpoint != access.endpoint ||
                      !link_up(self(), endpoint.nic()) || !link_up(holder(access.endpoint), access.target.nic_index());
    ++offer;
  }
  return endpoint.next_offer_check;
}

void empty_inbox() {
  Inbox &inbox = self().inbox();
  if (!inbox.ready) return;
  std::vector<unsigned> arrived;
  for (uint64_t ready = inbox.ready.exchange(0); ready; ready &= ready - 1) arrived.push_back(__builtin_ctzll(ready));
  std::ranges::sort(arrived, {}, [&](unsigned index) { return inbox.letters[index].envelope.sequence; });
  for (unsigned index : arrived) {
    const Letter &letter = inbox.letters[index];
    if (auto to = host().endpoints.find(letter.envelope.to); to != host().endpoints.end()) {
      if (letter.envelope.kind == Envelope::ack) take_ack(*to->second, letter.envelope);
      else arrive(*to->second, letter.envelope, letter.payload);
    }
    inbox.writers[index] = 0;
  }
}

} // namespace cxi
