#include "objects.hpp"

#include <algorithm>

namespace cxi {

Host &host() {
  // Never destroyed: the NIC thread may outlive main. A forked child starts afresh.
  static Host *current = (pthread_atfork(nullptr, nullptr, [] { current = new Host; }), new Host);
  return *current;
}

Call::Call(const char *name, Domain &domain, Endpoint *endpoint, Cq *cq) {
  if (domain.threading == FI_THREAD_DOMAIN) {
    occupied_[0] = domain.occupant;
  } else if (domain.threading != FI_THREAD_SAFE) {
    if (cq) occupied_[0] = cq->occupant;
    if (endpoint) {
      occupied_[0] = endpoint->occupant;
      if (endpoint->tx_cq) occupied_[1] = endpoint->tx_cq->occupant;
      if (endpoint->rx_cq && endpoint->rx_cq != endpoint->tx_cq) occupied_[2] = endpoint->rx_cq->occupant;
    }
  }
  for (const Occupant &occupant : occupied_)
    if (const char *other = occupant ? occupant->exchange(name) : nullptr)
      broken(17, domain.nic, "%s overlaps %s, and FI_THREAD_SAFE was not asked for", name, other);
  lock = Lock(host().mutex);
  host().changed.wait(lock, [&] { return !(endpoint && endpoint->in_driver) && !(cq && std::ranges::any_of(cq->endpoints, &Endpoint::in_driver)); });
}

Call::~Call() {
  lock.unlock();
  for (const Occupant &occupant : occupied_)
    if (occupant) *occupant = nullptr;
}

} // namespace cxi
