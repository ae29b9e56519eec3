// Messages between processes. A small one travels whole in the peer's inbox. Of a large one only
// an offer does; the receiver pulls the bytes after the match, and acknowledges.
#include "inbox.hpp"
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr size_t send_reorder_window = 8, letters_per_turn = 32;
constexpr Time least_retry = 50 * microsecond, longest_retry = 10 * millisecond, offer_check_period = 50 * millisecond;

// Each of these three takes the operation, unless a full inbox makes it wait.
void acknowledge(Endpoint &endpoint, OpPtr &op) {
  if (held(op->access.endpoint) && !put_letter(envelope_of(endpoint, *op, Envelope::ack, op->access.key), nullptr)) return;
  complete_receive(endpoint, *op->receive, op->envelope, op->buffer, op->access.length, op->code);
  op.reset();
}

void send_control_letter(Endpoint &endpoint, OpPtr &op) {
  if (!route(endpoint, op)) return;
  // A process that has no inbox has only RNR endpoints, which ignore it.
  if (!holder(op->access.endpoint).inbox || put_letter(envelope_of(endpoint, *op, op->envelope.kind), nullptr)) op.reset();
}

void send_letter(Endpoint &endpoint, OpPtr &op) {
  if (!route(endpoint, op)) return;
  if (op->mapping && !op->mapping->allocated(op->buffer, op->access.length))
    broken(10, endpoint.nic(), "the buffer at %p was freed while its send was in flight", op->buffer);
  if (!op->admitted && !(op->admitted = admit(endpoint, *op))) {
    op->code = Code::disabled;
    endpoint.flow.has_drops = true;
    return finish(endpoint, std::move(op));
  }

  if (!op->rendezvous) {
    if (!put_letter(envelope_of(endpoint, *op, Envelope::eager), op->local)) return;
    count(self(), endpoint.nic(), message_bytes_out, op->access.length);
    count(holder(op->access.endpoint), op->access.target.nic_index(), message_bytes_in, op->access.length);
    return succeed(endpoint, std::move(op));
  }
  if (!op->offered) {
    op->offer_key = key::message | new_ticket();
    op->offered = expose(endpoint.name, endpoint.ticket, op->offer_key, op->local, op->access.length, FI_REMOTE_READ);
  }
  if (op->offered && put_letter(envelope_of(endpoint, *op, Envelope::offer, op->offer_key), nullptr)) {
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
    // Acks and controls are at the front, and wait for nothing.
    bool in_order = endpoint.tx.msg_order & FI_ORDER_SAS || queue.front()->kind != Op::send;
    auto chosen = queue.begin() + (in_order ? 0 : endpoint.wire_random.below(std::min(queue.size(), send_reorder_window)));
    if ((*chosen)->kind == Op::pull) acknowledge(endpoint, *chosen);
    else if ((*chosen)->kind == Op::control) send_control_letter(endpoint, *chosen);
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
  take_letters([](const Envelope &envelope, const char *payload) {
    auto to = host().endpoints.find(envelope.to);
    if (to == host().endpoints.end() || to->second->rnr) return;
    if (envelope.kind == Envelope::ack) take_ack(*to->second, envelope);
    else if (envelope.kind == Envelope::drops || envelope.kind == Envelope::resume) take_control(*to->second, envelope);
    else arrive(*to->second, envelope, payload);
  });
}

} // namespace cxi
