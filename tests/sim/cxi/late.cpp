// Writes that land after their endpoint or their MR has been closed.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr size_t packet_size = 2048, most_trailing = 32;
// The retry handler's tries are spread over the time that it takes to give up.
constexpr unsigned tries = 8;

// Says whether the packet has found its end.
bool retry(Stray &stray, Lock &lock) {
  Name target = stray.access.target;
  Ticket peer = stray.access.endpoint = port_at(target).endpoint;
  if (!held(peer) || !link_up(self(), stray.nic) || !link_up(holder(peer), target.nic_index())) return false;
  Match match = look_up(stray.access);
  lock.unlock();
  if (match.verdict == Verdict::allowed) copy(stray.access, match, stray.skip, stray.bytes.data(), stray.bytes.size());
  lock.lock();
  return true;
}

} // namespace

void leave_stray(const Endpoint &endpoint, const Op &op) {
  if (op.kind != Op::write || !op.access.target.exists()) return;
  const char *start = op.local + op.moved;
  Time period = settings().error_delay_ns / tries;
  std::vector<char> bytes(start, start + std::min(packet_size, op.access.length - op.moved));
  host().strays.push_back({op.access, endpoint.nic(), op.moved, std::move(bytes), now() + period, now() + (tries - 1) * period});
}

void close_region(Region &region, std::shared_ptr<Mapping> mapping) {
  let_trail(region);
  auto &closed = host().closed_regions;
  closed.push_back({&region, std::move(mapping)});
  // They keep their places in the NIC's table.
  for (; closed.size() > most_trailing; closed.pop_front()) revoke(*closed.front().region);
  self().wake();
}

void end_closed_regions(Ticket endpoint) {
  std::erase_if(host().closed_regions, [&](const ClosedRegion &closed) {
    return closed.region->endpoint == endpoint && (revoke(*closed.region), true);
  });
}

Time tend_late_writes(Lock &lock) {
  auto &closed = host().closed_regions;
  for (; !closed.empty() && closed.front().region->closed_at + trailing_time <= now(); closed.pop_front()) revoke(*closed.front().region);
  Time due = closed.empty() ? never : closed.front().region->closed_at + trailing_time;
  for (Stray &stray : std::exchange(host().strays, {})) {
    if (stray.due <= now()) {
      // A try that this thread has slept through would come after the failure was reported.
      if (now() > stray.last + settings().error_delay_ns / tries / 2 || retry(stray, lock)) continue;
      stray.due += settings().error_delay_ns / tries;
    }
    if (stray.due > stray.last + millisecond) continue;
    due = std::min(due, stray.due);
    host().strays.push_back(std::move(stray));
  }
  return due;
}

} // namespace cxi
