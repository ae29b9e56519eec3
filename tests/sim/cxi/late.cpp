// Bytes that land after their endpoint or their MR has been closed.
//
// The retry handler knows no endpoints, so it goes on with a packet whose sender has closed or died.
// And closing a standard MR does not stop an operation that has begun to arrive: cxi has the driver
// cancel those with the MR's key, which the driver compares with another number. Only closing the
// target's endpoint cancels them.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

// The retry handler's tries are spread over the time that it takes to give up.
constexpr unsigned tries = 8;
constexpr Time closed_region_period = 5 * millisecond;

void keep_write(const Packet &packet, const char *bytes) {
  Nic &nic = nic_at(packet.access.target);
  Time time = now();
  for (unsigned index = 0; index < retry_count; index++) {
    Retry &retry = nic.retries[index];
    uint64_t taken_until = retry.taken_until;
    if (taken_until >= time || !retry.taken_until.compare_exchange_strong(taken_until, packet.expires)) continue;
    retry.packet = packet;
    copy_local(retry.bytes, bytes, packet.length);
    retry.written = packet.expires;
    raise_to(nic.retries_used, index + 1);
    Port &port = port_at(packet.access.target);
    raise_to(port.retried_until, packet.expires);
    if (Ticket peer = port.endpoint) announce(packet.access.target, peer);
    return;
  }
}

bool source_is_up(const Packet &packet) {
  const Process &source = holder(packet.source);
  bool remembered = packet.source > source.first_ticket;
  return remembered ? link_up(source, packet.source_nic) : !run().ledger.faults[packet.source_nic][link_down];
}

Match match_of(const Packet &packet) {
  if (!packet.begun_in) return look_up(packet.access);
  Region &region = nic_at(packet.access.target).regions[packet.region];
  return {Verdict::allowed, &region, packet.begun_in, region.address + packet.access.offset};
}

// Says whether the packet has found its end.
bool try_again(Packet &packet, char *local, Lock &lock) {
  // A try that this thread has slept through would come after the failure was reported.
  if (now() > packet.expires) return true;
  if (now() < packet.due) return false;
  packet.due += packet.period;
  Name target = packet.access.target;
  Ticket peer = packet.access.endpoint = port_at(target).endpoint;
  if (!held(peer) || !source_is_up(packet) || !link_up(holder(peer), target.nic_index())) return packet.due > packet.expires;
  Match match = match_of(packet);
  lock.unlock();
  if (match.verdict == Verdict::allowed) copy(packet.access, match, packet.skip, local, packet.length);
  lock.lock();
  return true;
}

Time retry_writes_to(unsigned index, Lock &lock) {
  Nic &nic = run().nics[settings().node][index];
  Time due = never;
  for (uint64_t place = 0, end = nic.retries_used; place < end; place++) {
    Retry &retry = nic.retries[place];
    uint64_t taken_until = retry.taken_until;
    if (taken_until < now() || retry.written != taken_until) continue;
    Packet packet = retry.packet;
    if (!host().by_port[index][packet.access.target.port] || retry.taken_until != taken_until) continue;
    if (try_again(packet, retry.bytes, lock)) retry.taken_until.compare_exchange_strong(taken_until, 0);
    else due = std::min(due, retry.packet.due = packet.due);
  }
  return due;
}

Time retry_reads(Lock &lock) {
  Time due = never;
  for (LateRead &read : std::exchange(host().late_reads, {})) {
    if (try_again(read.packet, read.local, lock)) continue;
    due = std::min(due, read.packet.due);
    host().late_reads.push_back(std::move(read));
  }
  return due;
}

template <class Test> void end_closed_regions_if(Test test) {
  std::erase_if(host().closed_regions, [&](const ClosedRegion &closed) { return test(*closed.region) && (revoke(*closed.region), true); });
}

} // namespace

void retry_later(const Endpoint &endpoint, const Op &op) {
  if ((op.kind != Op::write && op.kind != Op::read) || !op.access.target.exists()) return;
  Time period = settings().error_delay_ns / tries, time = now();
  size_t length = std::min(packet_size, op.access.length - op.moved);
  Packet packet{op.access, endpoint.ticket, endpoint.nic(), op.moved, length, 0, 0, time + period, period, time + tries * period - period / 2};
  if (op.begun.region) {
    packet.region = op.begun.region - nic_at(op.access.target).regions;
    packet.begun_in = op.begun.ticket;
    raise_to(op.begun.region->retried_until, packet.expires);
  }
  if (op.kind == Op::write) return keep_write(packet, op.local + op.moved);
  host().late_reads.push_back({packet, op.local + op.moved, op.mapping});
  host().next_retry = 0;
}

void close_region(Region &region, std::shared_ptr<Mapping> mapping) {
  close_to_new(region);
  if (!is_awaited(region)) return revoke(region);
  host().closed_regions.push_back({&region, std::move(mapping)});
  self().wake();
}

void end_closed_regions(Ticket endpoint) {
  end_closed_regions_if([&](const Region &region) { return region.endpoint == endpoint; });
}

Time tend_late_packets(Lock &lock) {
  Host &state = host();
  if (state.next_retry != never && state.next_retry <= now()) {
    state.next_retry = never;
    Time due = retry_reads(lock);
    for (unsigned nic = 0; nic < nic_count; nic++) due = std::min(due, retry_writes_to(nic, lock));
    state.next_retry = std::min(state.next_retry, due);
  }
  end_closed_regions_if([](const Region &region) { return !is_awaited(region); });
  return std::min(state.next_retry, state.closed_regions.empty() ? never : now() + closed_region_period);
}

} // namespace cxi
