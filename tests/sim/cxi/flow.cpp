// Flow control in the default protocol, whose recovery assumes that every endpoint survives.
//
// A NIC that has no room for a message disables the receiver's portal, and drops and counts all that
// follow. Each sender blocks that address, and tells the receiver how many it lost. Once those add up
// to the NIC's count, the receiver enables its portal and tells each sender to resume.
// The NIC does the dropping. The rest is the provider's, so it happens only while a CQ is read.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr uint64_t portal_disabled = 1ull << 63;

bool has_room(Name target, size_t bytes) {
  Port &port = port_at(target);
  // A message that finds no receive takes a list entry, and room in an overflow buffer.
  int64_t unexpected = 1 - port.spare_receives;
  if (unexpected > 0) {
    if (port.overflow_used + bytes > port.overflow_size) return false;
    if (in_use(target.node_index(), target.nic_index(), list_entries) + unexpected > port.list_entry_limit) return false;
  }
  if (!take_event_slot(port)) return false;
  port.spare_receives--;
  if (unexpected > 0) port.overflow_used += bytes;
  return true;
}

void send_control(Endpoint &endpoint, Name peer, Envelope::Kind kind, uint64_t drops) {
  auto op = std::make_unique<Op>();
  op->kind = Op::control;
  op->access.target = peer;
  op->envelope.kind = kind;
  op->data = drops;
  op->posted = now();
  endpoint.letters[peer.id()].push_front(std::move(op));
  schedule(endpoint);
}

bool has_sends_on_their_way(const Endpoint &endpoint, uint32_t peer) {
  auto goes_there = [&](const OpPtr &op) { return op->kind == Op::send && op->access.target.id() == peer; };
  auto queue = endpoint.letters.find(peer);
  return std::ranges::any_of(endpoint.commands, goes_there) ||
         (queue != endpoint.letters.end() && std::ranges::any_of(queue->second, goes_there)) ||
         std::ranges::any_of(endpoint.failing, [&](const auto &entry) { return goes_there(entry.second); });
}

void resume(Endpoint &endpoint, Name peer) {
  auto blocked = endpoint.flow.blocked.extract(peer.id());
  if (!blocked) broken(20, endpoint.nic(), "a peer says to resume, and this endpoint has not blocked it: its name was another's");
  for (OpPtr &op : blocked.mapped().dropped) {
    op->code = Code::ok;
    op->access.endpoint = 0;
    endpoint.started++;
    endpoint.letters[peer.id()].push_back(std::move(op));
  }
  schedule(endpoint);
}

void recover_receiver(Endpoint &endpoint) {
  Flow &flow = endpoint.flow;
  Port &port = port_at(endpoint.name);
  // The provider posts new overflow buffers for those that have filled.
  if (port.overflow_used) port.overflow_used = 0;
  if (!port.flow) return;
  flow.recovering = true;
  take_over_unexpected(endpoint);
  uint64_t all_told = portal_disabled | flow.drops_told;
  if (!port.flow.compare_exchange_strong(all_told, 0)) return;
  for (Name peer : std::exchange(flow.waiting, {})) send_control(endpoint, peer, Envelope::resume, 0);
  flow.drops_told = 0;
  flow.recovering = false;
}

} // namespace

bool admit(const Endpoint &endpoint, const Op &op) {
  Name target = op.access.target;
  Word &flow = port_at(target).flow;
  for (uint64_t state = flow;;) {
    if (!state && has_room(target, op.rendezvous ? 0 : op.access.length)) return true;
    if (flow.compare_exchange_strong(state, (state | portal_disabled) + 1)) break;
  }
  count(self(), endpoint.nic(), dropped_sends, 1);
  announce(target, op.access.endpoint);
  return false;
}

void take_control(Endpoint &endpoint, const Envelope &envelope) {
  endpoint.flow.controls.push_back(envelope);
  endpoint.tx_cq->fire();
  if (endpoint.rx_cq) endpoint.rx_cq->fire();
}

void recover_sender(Endpoint &endpoint) {
  Flow &flow = endpoint.flow;
  if (std::exchange(flow.has_drops, false)) {
    for (Event &event : endpoint.tx_events)
      if (event.op->code == Code::disabled && event.op->kind == Op::send) flow.blocked[event.op->access.target.id()].dropped.push_back(std::move(event.op));
    std::erase_if(endpoint.tx_events, [](const Event &event) { return !event.op; });
  }
  for (auto &[peer, blocked] : flow.blocked) {
    if (blocked.told || has_sends_on_their_way(endpoint, peer)) continue;
    blocked.told = true;
    send_control(endpoint, blocked.dropped.front()->access.target, Envelope::drops, blocked.dropped.size());
  }
  for (const Envelope &control : std::exchange(flow.controls, {})) {
    if (control.code != Code::ok)
      broken(20, endpoint.nic(), "flow control cannot tell a peer %s: its return code is %d",
             control.kind == Envelope::resume ? "to resume" : "of the sends that it dropped", int(control.code));
    if (control.kind == Envelope::resume) {
      resume(endpoint, control.source);
    } else {
      // An endpoint that has only inherited the name counts these too, and never answers.
      flow.drops_told += control.data;
      flow.waiting.push_back(control.source);
    }
  }
}

void recover(Endpoint &endpoint) {
  recover_sender(endpoint);
  if (endpoint.receiving()) recover_receiver(endpoint);
}

bool has_flow_events(const Endpoint &endpoint) {
  return !endpoint.flow.controls.empty() || (port_at(endpoint.name).flow && !endpoint.flow.recovering);
}

} // namespace cxi
