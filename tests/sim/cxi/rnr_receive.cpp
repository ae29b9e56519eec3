// Receives of FI_PROTO_CXI_RNR. They are posted in the run's memory, where senders claim and fill them.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

// Takes a slot from the endpoint that posted it. A sender that is filling it frees it when it is done.
void withdraw(Posted &slot) {
  uint64_t state = slot.state;
  auto in_use = [&] { return Posted::phase(state) == Posted::claimed || Posted::phase(state) == Posted::abandoned; };
  while (!slot.state.compare_exchange_weak(state, in_use() ? Posted::state_of(Posted::ticket(state), Posted::abandoned) : 0)) {}
  if (in_use()) revoke(slot.region);
}

bool is_free(const Posted &slot) {
  uint64_t state = slot.state;
  return !state || (Posted::phase(state) == Posted::abandoned && !held(Posted::ticket(state)));
}

std::shared_ptr<Receive> vacate(Endpoint &endpoint, size_t index) {
  std::shared_ptr<Receive> receive = std::move(endpoint.slots[index]);
  unlink_receive(endpoint, *receive);
  return receive;
}

void complete_slot(Endpoint &endpoint, size_t index) {
  Posted &slot = posted_at(endpoint.name)[index];
  Envelope envelope = slot.envelope;
  slot.state = 0;
  std::shared_ptr<Receive> receive = vacate(endpoint, index);
  size_t length = std::min<size_t>(envelope.length, receive->length);
  if (!receive->mapping->allocated(receive->buffer, length))
    broken(10, endpoint.nic(), "the receive buffer at %p was freed while it was posted", receive->buffer);
  receive->filling = 1;
  complete_receive(endpoint, *receive, envelope, receive->buffer, length, envelope.code);
}

} // namespace

void clear_slots(Name name) {
  for (uint64_t index = 0, end = port_at(name).slots_used; index < end; index++) withdraw(posted_at(name)[index]);
}

bool post_in_slot(Endpoint &endpoint, std::shared_ptr<Receive> receive) {
  Posted *slots = posted_at(endpoint.name);
  size_t index = 0;
  while (index < posted_count && !is_free(slots[index])) index++;
  if (index == posted_count) return false;
  Posted &slot = slots[index];
  Ticket ticket = new_ticket();
  slot.region.endpoint = endpoint.ticket;
  describe(slot.region, *receive->mapping, receive->buffer, receive->length);
  slot.region.ticket = ticket;
  slot.tag = receive->tag;
  slot.ignore = receive->ignore;
  if (index >= endpoint.slots.size()) endpoint.slots.resize(index + 1);
  endpoint.slots[index] = std::move(receive);
  raise_to(port_at(endpoint.name).slots_used, index + 1);
  slot.state = Posted::state_of(ticket, Posted::waiting);
  return true;
}

void take_arrivals(Endpoint &endpoint) {
  Port &port = port_at(endpoint.name);
  if (!endpoint.receiving() || !port.news || !port.news.exchange(0)) return;
  // A later arrival may have come after one that this scan has already passed, so it waits for the next.
  uint64_t newest = port.arrivals;
  Posted *slots = posted_at(endpoint.name);
  std::vector<size_t> arrived;
  for (size_t index = 0; index < endpoint.slots.size(); index++) {
    if (!endpoint.slots[index]) continue;
    Posted &slot = slots[index];
    uint64_t state = slot.state;
    if (Posted::phase(state) == Posted::filled && slot.envelope.sequence <= newest) {
      arrived.push_back(index);
    } else if (Posted::phase(state) == Posted::claimed && !held(Posted::ticket(state)) && slot.state == state) {
      // The sender died in the middle of its message.
      slot.envelope = {};
      slot.envelope.code = Code::target_cancelled;
      arrived.push_back(index);
    }
  }
  std::ranges::sort(arrived, {}, [&](size_t index) { return slots[index].envelope.sequence; });
  for (size_t index : arrived) complete_slot(endpoint, index);
  endpoint.rx_cq->fire();
}

bool cancel_in_slot(Endpoint &endpoint, void *context) {
  auto found = std::ranges::find_if(endpoint.slots, [&](const auto &receive) { return receive && receive->context == context; });
  if (found == endpoint.slots.end()) return false;
  size_t index = found - endpoint.slots.begin();
  Posted &slot = posted_at(endpoint.name)[index];
  // One that has matched completes as usual.
  uint64_t waiting = Posted::state_of(slot.region.ticket, Posted::waiting);
  if (slot.state.compare_exchange_strong(waiting, 0)) report_cancelled(endpoint, *vacate(endpoint, index));
  return true;
}

void drop_slots(Endpoint &endpoint) {
  clear_slots(endpoint.name);
  for (size_t index = 0; index < endpoint.slots.size(); index++)
    if (endpoint.slots[index]) release_descriptor(*vacate(endpoint, index));
}

} // namespace cxi
