// An endpoint's life: open, bind, enable, close.
#include "inbox.hpp"
#include "objects.hpp"

#include <algorithm>
#include <cstring>
#include <unistd.h>

namespace cxi {
namespace {

constexpr int set_retry_time = -(0xccc << 16) + 9;
constexpr size_t max_min_multi_recv = (1 << 24) - 1;

// What an endpoint answers before it is enabled, or without the capability.
fi_ops_msg no_message_ops{sizeof(fi_ops_msg), unsupported, unsupported, unsupported, unsupported,
                          unsupported,        unsupported, unsupported, unsupported, unsupported};
fi_ops_tagged no_tagged_ops{sizeof(fi_ops_tagged), unsupported, unsupported, unsupported, unsupported,
                            unsupported,           unsupported, unsupported, unsupported, unsupported};
fi_ops_rma no_rma_ops{sizeof(fi_ops_rma), unsupported, unsupported, unsupported, unsupported,
                      unsupported,        unsupported, unsupported, unsupported, unsupported};

// The control queue, and in the default protocol three overflow buffers.
uint64_t own_list_entries(const Endpoint &endpoint) { return endpoint.rnr ? 1 : 4; }

// Two for each receive and a few of the provider's own, or the CQ's size if that is more; in whole pages.
uint64_t event_slots(const Endpoint &endpoint) {
  constexpr uint64_t spare = 36, per_page = 64;
  return (std::max(2 * endpoint.rx.size + spare, endpoint.rx_cq->size) + per_page - 1) / per_page * per_page;
}

int bind_cq(Endpoint &endpoint, Cq &cq, uint64_t flags) {
  if (cq.domain != endpoint.domain || flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) return -FI_EINVAL;
  if ((flags & FI_TRANSMIT && endpoint.tx_cq) || (flags & FI_RECV && endpoint.rx_cq)) return -FI_EINVAL;
  if (flags & (FI_TRANSMIT | FI_RECV) && endpoint.tx_cq != &cq && endpoint.rx_cq != &cq) cq.endpoints.push_back(&endpoint);
  if (flags & FI_TRANSMIT) {
    endpoint.tx_cq = &cq;
    endpoint.tx_selective = flags & FI_SELECTIVE_COMPLETION;
  }
  if (flags & FI_RECV) {
    endpoint.rx_cq = &cq;
    endpoint.rx_selective = flags & FI_SELECTIVE_COMPLETION;
  }
  return 0;
}

int bind_endpoint(fid_t fid, fid_t to, uint64_t flags) {
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_ep_bind", endpoint);
  if (endpoint.ticket) return -FI_EOPBADSTATE;
  if (to->fclass == FI_CLASS_CQ) return bind_cq(endpoint, object<Cq>(to), flags);
  if (to->fclass != FI_CLASS_AV || endpoint.av || object<Av>(to).domain != endpoint.domain) return -FI_EINVAL;
  endpoint.av = &object<Av>(to);
  endpoint.av->endpoints++;
  return 0;
}

// Takes the lowest free port, so that a restarted process gets its old name.
bool take_port(Endpoint &endpoint) {
  Ticket ticket = new_ticket();
  for (unsigned index = 0; index < settings().endpoints; index++) {
    Name name = Name::of(settings().node, endpoint.nic(), index);
    Port &port = port_at(name);
    Ticket old = port.endpoint;
    if (held(old) || !port.endpoint.compare_exchange_strong(old, ticket)) continue;
    port.vni = endpoint.vni;
    port.spare_receives = port.flow = port.overflow_used = port.events = 0;
    port.overflow_size = settings().overflow_buffers * settings().overflow_buffer_size;
    port.list_entry_limit = settings().hardware_matching ? settings().list_entries : UINT64_MAX;
    port.event_slots = endpoint.receiving() ? event_slots(endpoint) : 0;
    port.protocol = endpoint.receiving() ? endpoint.protocol() : 0;
    clear_slots(name);
    endpoint.name = name;
    endpoint.ticket = ticket;
    return true;
  }
  return false;
}

bool allows_traffic_class(uint32_t tclass) {
  unsigned bit = tclass == FI_TC_DEDICATED_ACCESS ? 1 : tclass == FI_TC_LOW_LATENCY ? 2 : tclass == FI_TC_BULK_DATA ? 4 : 8;
  return settings().traffic_classes & bit;
}

int enable_endpoint(Endpoint &endpoint) {
  if (endpoint.ticket) return 0;
  if (!endpoint.av) return -FI_ENOAV;
  if (!endpoint.tx_cq || (endpoint.receiving() && !endpoint.rx_cq)) return -FI_ENOCQ;
  if (!allows_traffic_class(endpoint.tx.tclass)) endpoint.tx.tclass = FI_TC_BEST_EFFORT;
  if (!allows_traffic_class(endpoint.tx.tclass)) return -FI_EDOMAIN;
  if (!reserve(endpoint.nic(), list_entries, own_list_entries(endpoint), settings().list_entries)) return -FI_ENOSPC;
  if (!endpoint.rnr) open_inbox();
  if (!take_port(endpoint)) {
    adjust(endpoint.nic(), list_entries, -own_list_entries(endpoint));
    return -FI_ENOSPC;
  }
  endpoint.post_random = Random(2 * endpoint.name.id());
  endpoint.wire_random = Random(2 * endpoint.name.id() + 1);
  if ((endpoint.tx.caps | endpoint.rx.caps) & FI_MSG) endpoint.msg = &message_ops;
  if ((endpoint.tx.caps | endpoint.rx.caps) & FI_TAGGED) endpoint.tagged = &tagged_ops;
  if (endpoint.tx.caps & FI_RMA && endpoint.tx.caps & (FI_READ | FI_WRITE)) endpoint.rma = &rma_ops;
  host().endpoints[endpoint.ticket] = &endpoint;
  host().by_port[endpoint.nic()][endpoint.name.port] = &endpoint;
  if (port_at(endpoint.name).retried_until > now()) announce(endpoint.name, endpoint.ticket);
  adjust(endpoint.nic(), open_endpoints, 1);
  return 0;
}

int set_value(Endpoint &endpoint, const fi_fid_var &variable) {
  if (variable.name != set_retry_time || !variable.val || !endpoint.rnr) return -FI_EINVAL;
  endpoint.retry_time = *static_cast<const uint64_t *>(variable.val) * microsecond;
  return 0;
}

int control_endpoint(fid_t fid, int command, void *argument) {
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_control of an endpoint", endpoint);
  if (command == FI_ENABLE) return enable_endpoint(endpoint);
  if (command == FI_SET_VAL && argument) return set_value(endpoint, *static_cast<fi_fid_var *>(argument));
  if ((command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) || !argument) return -FI_EINVAL;
  uint64_t &flags = *static_cast<uint64_t *>(argument), side = flags & (FI_TRANSMIT | FI_RECV);
  if (side != FI_TRANSMIT && side != FI_RECV) return -FI_EINVAL;
  uint64_t &defaults = side == FI_TRANSMIT ? endpoint.tx.op_flags : endpoint.rx.op_flags;
  if (command == FI_GETOPSFLAG) flags = defaults;
  else defaults = flags & ~side;
  return 0;
}

void drop_operations(Endpoint &endpoint) {
  auto drop = [](const OpPtr &op) {
    if (op && op->mr) op->mr->operations--;
    if (op) end_in(op->begun);
    if (op && op->offered) revoke(*op->offered);
  };
  drop(endpoint.transfer);
  for (const OpPtr &op : endpoint.commands) drop(op);
  for (const OpPtr &op : endpoint.transfers) drop(op);
  for (const auto &[peer, queue] : endpoint.letters)
    for (const OpPtr &op : queue) drop(op);
  for (const auto &[key, op] : endpoint.offers) drop(op);
  for (const auto &[peer, blocked] : endpoint.flow.blocked)
    for (const OpPtr &op : blocked.dropped) drop(op);
  for (const auto *timed : {&endpoint.failing, &endpoint.flights, &endpoint.retries})
    for (const auto &[due, op] : *timed) drop(op);
  for (const Event &event : endpoint.tx_events) drop(event.op);
}

// As txc_cleanup does, for 3 s.
void wait_for_operations(Endpoint &endpoint, Lock &lock) {
  Time end = now() + settings().close_wait_ns;
  while ((endpoint.started || !endpoint.commands.empty() || endpoint.flow.has_drops || !endpoint.flow.blocked.empty()) && now() < end) {
    recover_sender(endpoint);
    lock.unlock();
    usleep(1000);
    lock.lock();
  }
}

int close_endpoint(fid_t fid) {
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_close of an endpoint", endpoint);
  if (endpoint.bound_mrs) return -FI_EBUSY;
  if (endpoint.ticket) {
    wait_for_operations(endpoint, call.lock);
    if (endpoint.flow.recovering) broken(20, endpoint.nic(), "an endpoint is closed while its receive side is in flow control");
    host().endpoints.erase(endpoint.ticket);
    host().by_port[endpoint.nic()][endpoint.name.port] = nullptr;
    unschedule(endpoint, call.lock);
    port_at(endpoint.name).protocol = 0;
    end_closed_regions(endpoint.ticket);
    drop_operations(endpoint);
    drop_receives(endpoint);
    port_at(endpoint.name).endpoint = 0;
    adjust(endpoint.nic(), list_entries, -own_list_entries(endpoint));
    adjust(endpoint.nic(), open_endpoints, -1);
  }
  for (Cq *cq : {endpoint.tx_cq, endpoint.rx_cq})
    if (cq) std::erase(cq->endpoints, &endpoint);
  if (endpoint.av) endpoint.av->endpoints--;
  endpoint.domain->children--;
  delete &endpoint;
  return 0;
}

ssize_t cancel(fid_t fid, void *context) {
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_cancel", endpoint);
  if (!endpoint.receiving()) return -FI_ENOENT;
  return cancel_receive(endpoint, context) || (endpoint.rnr && cancel_send(endpoint, context)) ? 0 : -FI_ENOENT;
}

int get_endpoint_option(fid_t fid, int level, int option, void *value, size_t *size) {
  if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  if (!value || !size) return -FI_EINVAL;
  if (*size < sizeof(size_t)) return -FI_ETOOSMALL;
  *static_cast<size_t *>(value) = object<Endpoint>(fid).min_multi_recv;
  *size = sizeof(size_t);
  return 0;
}

int set_endpoint_option(fid_t fid, int level, int option, const void *value, size_t) {
  if (level == FI_OPT_ENDPOINT && option == FI_OPT_CUDA_API_PERMITTED) return -FI_EOPNOTSUPP;
  if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  if (!value || *static_cast<const size_t *>(value) > max_min_multi_recv) return -FI_EINVAL;
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_setopt", endpoint);
  endpoint.min_multi_recv = *static_cast<const size_t *>(value);
  return 0;
}

int get_name(fid_t fid, void *name, size_t *size) {
  const Endpoint &endpoint = object<Endpoint>(fid);
  if (!endpoint.ticket) return -FI_EOPBADSTATE;
  size_t room = std::min(*size, sizeof(Name));
  if (room) memcpy(name, &endpoint.name, room);
  *size = sizeof(Name);
  return room == sizeof(Name) ? 0 : -FI_ETOOSMALL;
}

fi_ops endpoint_fid_ops{sizeof(fi_ops), close_endpoint, bind_endpoint, control_endpoint, unsupported, nullptr, unsupported};
fi_ops_ep endpoint_ops{sizeof(fi_ops_ep), cancel,      get_endpoint_option, set_endpoint_option,
                       unsupported,       unsupported, unsupported,         unsupported};
fi_ops_cm naming_ops{sizeof(fi_ops_cm), unsupported, get_name,    unsupported, unsupported,
                     unsupported,       unsupported, unsupported, unsupported, unsupported};

} // namespace

int open_endpoint(fid_domain *fid, fi_info *info, fid_ep **result, void *context) {
  Domain &domain = object<Domain>(fid);
  if (!info || !info->ep_attr || !info->tx_attr || !info->rx_attr || !info->domain_attr || !info->src_addr) return -FI_EINVAL;
  if (!acceptable(*info) || !auth_keys_valid(*info, domain.nic)) return -FI_EINVAL;
  if (static_cast<Name *>(info->src_addr)->nic != Name::of(settings().node, domain.nic, 0).nic) return -FI_EINVAL;
  AuthKey auth_key = domain.auth_key;
  if (info->ep_attr->auth_key) memcpy(&auth_key, info->ep_attr->auth_key, sizeof auth_key);
  if (auth_key.service != domain.auth_key.service) return -FI_EINVAL;

  Call call("fi_endpoint", domain);
  auto *endpoint = new Endpoint();
  endpoint->fid = {FI_CLASS_EP, context, &endpoint_fid_ops};
  endpoint->ops = &endpoint_ops;
  endpoint->cm = &naming_ops;
  endpoint->msg = &no_message_ops;
  endpoint->tagged = &no_tagged_ops;
  endpoint->rma = &no_rma_ops;
  endpoint->rnr = info->ep_attr->protocol == FI_PROTO_CXI_RNR;
  endpoint->retry_time = settings().retry_time_ns;
  endpoint->domain = &domain;
  endpoint->tx = *info->tx_attr;
  endpoint->rx = *info->rx_attr;
  endpoint->vni = auth_key.vni;
  domain.children++;
  *result = endpoint;
  return 0;
}

} // namespace cxi
