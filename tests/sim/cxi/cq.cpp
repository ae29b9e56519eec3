// The completion queue: the only way to the NIC's events, and the wait object.
#include "objects.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

namespace cxi {

void Cq::fire() {
  if (armed) eventfd_write(fd, 1);
  armed = false;
}

void set_error(fi_cq_err_entry &entry, Code code) {
  entry.prov_errno = int(code);
  entry.err = code == Code::undeliverable ? FI_EHOSTUNREACH : code == Code::no_vni ? FI_ENOTCONN : FI_EIO;
}

namespace {

constexpr Time landing_after_completion = 2 * millisecond;
constexpr unsigned empty_wakeup_odds = 16;

void retire_op(Endpoint &endpoint, const Op &op) {
  if (op.mapping && !op.mapping->allocated(op.buffer, op.access.length))
    broken(10, endpoint.nic(), "the buffer at %p was freed before its operation's completion", op.buffer);
  if (op.mr) op.mr->operations--;
  endpoint.credits_used--;
  endpoint.rendezvous_sends -= op.rendezvous;
}

void collect(Cq &cq, Endpoint &endpoint, std::deque<Event> &events) {
  for (Event &event : events) {
    if (event.op && hold_for_retry(endpoint, event.op)) continue;
    if (event.op && event.op->cancelled && event.entry.err) event.entry.err = FI_ECANCELED;
    if (event.op) retire_op(endpoint, *event.op);
    if (event.mr) event.mr->operations--;
    if (event.reported) cq.entries.push_back(event.entry);
  }
  events.clear();
}

void hasten_landings(Endpoint &endpoint) {
  Time due = now() + landing_after_completion;
  for (auto op = endpoint.landings.rbegin(); op != endpoint.landings.rend() && (*op)->due > due; ++op) (*op)->due = due;
  schedule(endpoint);
}

void collect_all(Cq &cq) {
  for (Endpoint *endpoint : cq.endpoints) {
    if (endpoint->ticket && !endpoint->rnr) recover(*endpoint);
    if (endpoint->tx_cq == &cq) {
      if (!endpoint->tx_events.empty() && !endpoint->landings.empty()) hasten_landings(*endpoint);
      collect(cq, *endpoint, endpoint->tx_events);
      endpoint->saturated = false;
      retry_sends(*endpoint);
    }
    if (endpoint->rx_cq == &cq && endpoint->ticket) {
      if (Word &events = port_at(endpoint->name).events; events) events = 0;
      if (endpoint->rnr) take_arrivals(*endpoint);
      collect(cq, *endpoint, endpoint->rx_events);
    }
  }
}

ssize_t read_from(fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources) {
  Cq &cq = object<Cq>(fid);
  Call call("fi_cq_read", *cq.domain, nullptr, &cq);
  host().polls++;
  if (cq.entries.empty()) help_nic(call.lock);
  collect_all(cq);
  if (cq.entries.empty()) return -FI_EAGAIN;
  size_t taken = 0;
  for (; taken < count && !cq.entries.empty() && !cq.entries.front().err; taken++) {
    // Every format is a prefix of the error entry.
    memcpy(static_cast<char *>(buffer) + taken * cq.entry_size, &cq.entries.front(), cq.entry_size);
    if (sources) sources[taken] = cq.entries.front().src_addr;
    cq.entries.pop_front();
  }
  return count && !taken ? -FI_EAVAIL : ssize_t(taken);
}

ssize_t read_entries(fid_cq *fid, void *buffer, size_t count) { return read_from(fid, buffer, count, nullptr); }

ssize_t read_error(fid_cq *fid, fi_cq_err_entry *entry, uint64_t) {
  Cq &cq = object<Cq>(fid);
  Call call("fi_cq_readerr", *cq.domain, nullptr, &cq);
  if (cq.entries.empty() || !cq.entries.front().err) return -FI_EAGAIN;
  fi_cq_err_entry &error = cq.entries.front();
  if (entry->err_data_size) error.err_data = entry->err_data;
  bool has_source = cq.domain->fabric->api_version >= FI_VERSION(1, 20);
  memcpy(entry, &error, has_source ? sizeof error : offsetof(fi_cq_err_entry, src_addr));
  cq.entries.pop_front();
  return 1;
}

int arm(Cq &cq) {
  if (cq.fd < 0) return -FI_EINVAL;
  Call call("fi_trywait", *cq.domain, nullptr, &cq);
  host().waits++;
  if (!cq.entries.empty()) return -FI_EAGAIN;
  for (const Endpoint *endpoint : cq.endpoints) {
    if (endpoint->tx_cq == &cq && (endpoint->saturated || !endpoint->tx_events.empty())) return -FI_EAGAIN;
    if (endpoint->rx_cq == &cq && endpoint->ticket && (!endpoint->rx_events.empty() || port_at(endpoint->name).events)) return -FI_EAGAIN;
    if (endpoint->ticket && has_flow_events(*endpoint)) return -FI_EAGAIN;
    // Nothing wakes a sleeper for a retry, which SHS 12 overlooks.
    if (!endpoint->retries.empty() && !settings().release_1_22) return -FI_EAGAIN;
  }
  eventfd_t ignored;
  eventfd_read(cq.fd, &ignored);
  cq.armed = true;
  // Release 1.22 watches a sysfs file for input, and such a file is always readable.
  if (settings().release_1_22 || cq.random.one_in(empty_wakeup_odds)) cq.fire();
  return 0;
}

ssize_t wait_from(fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources, const void *, int timeout) {
  Cq &cq = object<Cq>(fid);
  if (cq.fd < 0) return -FI_EINVAL;
  for (Time end = timeout < 0 ? never : now() + timeout * millisecond;;) {
    ssize_t result = read_from(fid, buffer, count, sources);
    Time time = now();
    if (result != -FI_EAGAIN || time >= end) return result;
    pollfd wait{cq.fd, POLLIN, 0};
    if (arm(cq) == 0) poll(&wait, 1, timeout < 0 ? -1 : int((end - time) / millisecond + 1));
  }
}

ssize_t wait_entries(fid_cq *fid, void *buffer, size_t count, const void *condition, int timeout) {
  return wait_from(fid, buffer, count, nullptr, condition, timeout);
}

// SHS 12 takes the NIC's code for an errno.
const char *describe_code(fid_cq *, int code, const void *, char *text, size_t size) {
  const char *name = strerror(code);
  if (text && size) snprintf(text, size, "%s", name);
  return name;
}

int control_cq(fid_t fid, int command, void *argument) {
  Cq &cq = object<Cq>(fid);
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj *>(argument) = cq.wait_object;
    return 0;
  }
  if (command != FI_GETWAIT) return -FI_ENOSYS;
  if (cq.fd < 0) return -FI_ENODATA;
  if (cq.wait_object == FI_WAIT_FD) {
    *static_cast<int *>(argument) = cq.fd;
    return 0;
  }
  auto &set = *static_cast<fi_wait_pollfd *>(argument);
  if (!set.nfds) return -FI_ETOOSMALL;
  set.fd[0] = {cq.fd, POLLIN, 0};
  set.nfds = 1;
  return 0;
}

int close_cq(fid_t fid) {
  Cq &cq = object<Cq>(fid);
  Call call("fi_close of a CQ", *cq.domain, nullptr, &cq);
  if (!cq.endpoints.empty()) return -FI_EBUSY;
  if (cq.fd >= 0) close(cq.fd);
  cq.domain->children--;
  delete &cq;
  return 0;
}

size_t entry_size(fi_cq_format format) {
  switch (format) {
  case FI_CQ_FORMAT_UNSPEC:
  case FI_CQ_FORMAT_CONTEXT: return sizeof(fi_cq_entry);
  case FI_CQ_FORMAT_MSG: return sizeof(fi_cq_msg_entry);
  case FI_CQ_FORMAT_DATA: return sizeof(fi_cq_data_entry);
  case FI_CQ_FORMAT_TAGGED: return sizeof(fi_cq_tagged_entry);
  default: return 0;
  }
}

fi_ops cq_fid_ops{sizeof(fi_ops), close_cq, unsupported, control_cq, unsupported, nullptr, unsupported};
fi_ops_cq cq_ops{sizeof(fi_ops_cq), read_entries, read_from, read_error, wait_entries, wait_from, unsupported, describe_code};

} // namespace

int try_wait(fid_fabric *, fid **fids, int count) {
  for (int index = 0; index < count; index++) {
    if (fids[index]->fclass != FI_CLASS_CQ) return -FI_EINVAL;
    if (int error = arm(object<Cq>(fids[index]))) return error;
  }
  return 0;
}

int open_cq(fid_domain *fid, fi_cq_attr *attr, fid_cq **result, void *context) {
  Domain &domain = object<Domain>(fid);
  fi_wait_obj wait = !attr ? FI_WAIT_NONE : attr->wait_obj == FI_WAIT_UNSPEC ? FI_WAIT_FD : attr->wait_obj;
  auto cq = std::make_unique<Cq>();
  cq->entry_size = entry_size(attr ? attr->format : FI_CQ_FORMAT_UNSPEC);
  if (!cq->entry_size || (wait != FI_WAIT_NONE && wait != FI_WAIT_FD && wait != FI_WAIT_POLLFD)) return -FI_ENOSYS;
  if (wait != FI_WAIT_NONE && (cq->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) return -errno;
  Call call("fi_cq_open", domain);
  cq->fid = {FI_CLASS_CQ, context, &cq_fid_ops};
  cq->ops = &cq_ops;
  cq->domain = &domain;
  cq->wait_object = wait;
  cq->size = attr && attr->size ? attr->size : settings().cq_size;
  cq->random = Random(domain.nic);
  domain.children++;
  *result = cq.release();
  return 0;
}

} // namespace cxi
