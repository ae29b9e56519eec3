// An RDM provider that does as little as it can. RMA completes at once and moves nothing.
// Sends, from host memory, are copied to an endpoint of the same process.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/providers/fi_prov.h>
#include <string>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utility>
#include <vector>

namespace {

constexpr uint64_t caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE |
                          FI_MULTI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr size_t queue_size = 1024;
constexpr int domains = 4;

using Name = uint64_t;

template <class Result, class... Arguments> Result unsupported(Arguments...) { return -FI_ENOSYS; }
template <class Object> Object &object(void *fid) { return *static_cast<Object *>(fid); }
template <class Object> int destroy(fid_t fid) { return delete &object<Object>(fid), 0; }
template <class Object> fi_ops plain_ops{sizeof(fi_ops), destroy<Object>, unsupported, unsupported, unsupported, nullptr, unsupported};

// Guards everything but RMA completions, which take no lock unless FI_THREAD_SAFE was asked for.
std::mutex slow_path;

struct Domain : fid_domain {
  bool thread_safe;
};

struct Av : fid_av {
  std::vector<Name> names;
};

struct Cq : fid_cq {
  size_t entry_size;
  int fd = -1;
  bool thread_safe;
  std::atomic<bool> armed, has_messages;
  std::mutex rma_mutex;
  std::vector<fi_cq_tagged_entry> rma;
  size_t rma_taken;
  std::deque<fi_cq_err_entry> messages;

  ~Cq() {
    if (fd >= 0) close(fd);
  }
  auto lock_rma() { return thread_safe ? std::unique_lock(rma_mutex) : std::unique_lock<std::mutex>(); }
  void fire() {
    if (armed.load(std::memory_order_relaxed) && armed.exchange(false)) eventfd_write(fd, 1);
  }
  void report(void *context, uint64_t operation, int error = 0, void *buffer = nullptr, size_t length = 0, size_t lost = 0) {
    fi_cq_err_entry &entry = messages.emplace_back();
    entry.op_context = context;
    entry.flags = FI_MSG | operation;
    entry.err = error;
    entry.buf = buffer;
    entry.len = length;
    entry.olen = lost;
    has_messages = true;
    fire();
  }
};

struct Receive {
  char *buffer;
  size_t length;
  void *context;
  bool multi;
};

struct Endpoint;
std::map<Name, Endpoint *> endpoints;

struct Endpoint : fid_ep {
  Name name;
  Av *av;
  Cq *tx_cq, *rx_cq;
  uint64_t rx_flags;
  size_t min_multi_recv = 64;
  std::deque<Receive> receives;
  std::deque<std::vector<char>> unexpected;

  ~Endpoint() {
    std::lock_guard lock(slow_path);
    endpoints.erase(name);
  }
};

// Completion queues

ssize_t read_cq(fid_cq *fid, void *buffer, size_t count) {
  Cq &cq = object<Cq>(fid);
  size_t taken = 0;
  // Every format is a prefix of the next larger one.
  auto take = [&](const void *entry) { memcpy(static_cast<char *>(buffer) + taken++ * cq.entry_size, entry, cq.entry_size); };
  if (cq.has_messages) {
    std::lock_guard lock(slow_path);
    for (; taken < count && !cq.messages.empty(); cq.messages.pop_front()) {
      if (cq.messages.front().err) return taken ? ssize_t(taken) : -FI_EAVAIL;
      take(&cq.messages.front());
    }
    cq.has_messages = !cq.messages.empty();
  }
  auto lock = cq.lock_rma();
  while (taken < count && cq.rma_taken < cq.rma.size()) take(&cq.rma[cq.rma_taken++]);
  if (cq.rma_taken >= 4 * queue_size || cq.rma_taken == cq.rma.size()) {
    cq.rma.erase(cq.rma.begin(), cq.rma.begin() + cq.rma_taken);
    cq.rma_taken = 0;
  }
  return taken ? ssize_t(taken) : -FI_EAGAIN;
}

ssize_t read_cq_error(fid_cq *fid, fi_cq_err_entry *entry, uint64_t) {
  Cq &cq = object<Cq>(fid);
  std::lock_guard lock(slow_path);
  if (cq.messages.empty() || !cq.messages.front().err) return -FI_EAGAIN;
  memcpy(entry, &cq.messages.front(), offsetof(fi_cq_err_entry, err_data));
  entry->err_data_size = 0;
  cq.messages.pop_front();
  return 1;
}

const char *describe_error(fid_cq *, int, const void *, char *text, size_t size) {
  if (text && size) *text = 0;
  return "";
}

int control_cq(fid_t fid, int command, void *argument) {
  if (command != FI_GETWAIT) return -FI_ENOSYS;
  return (*static_cast<int *>(argument) = object<Cq>(fid).fd) < 0 ? -FI_ENODATA : 0;
}

int try_wait(fid_fabric *, fid **fids, int count) {
  for (int index = 0; index < count; index++) {
    Cq &cq = object<Cq>(fids[index]);
    if (cq.fd < 0) return -FI_EINVAL;
    std::lock_guard messages(slow_path);
    auto rma = cq.lock_rma();
    if (!cq.messages.empty() || cq.rma_taken < cq.rma.size()) return -FI_EAGAIN;
    eventfd_t ignored;
    eventfd_read(cq.fd, &ignored);
    cq.armed = true;
  }
  return 0;
}

fi_ops cq_fid_ops{sizeof(fi_ops), destroy<Cq>, unsupported, control_cq, unsupported, nullptr, unsupported};
fi_ops_cq cq_ops{sizeof(fi_ops_cq), read_cq, unsupported, read_cq_error, unsupported, unsupported, unsupported, describe_error};

int open_cq(fid_domain *domain, fi_cq_attr *attr, fid_cq **result, void *context) {
  constexpr size_t sizes[] = {sizeof(fi_cq_entry), sizeof(fi_cq_entry), sizeof(fi_cq_msg_entry), sizeof(fi_cq_data_entry),
                              sizeof(fi_cq_tagged_entry)};
  bool waits = attr->wait_obj == FI_WAIT_FD || attr->wait_obj == FI_WAIT_UNSPEC;
  if (attr->format > FI_CQ_FORMAT_TAGGED || (!waits && attr->wait_obj != FI_WAIT_NONE)) return -FI_ENOSYS;
  int fd = waits ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
  if (waits && fd < 0) return -errno;
  auto *cq = new Cq();
  cq->fid = {FI_CLASS_CQ, context, &cq_fid_ops};
  cq->ops = &cq_ops;
  cq->entry_size = sizes[attr->format];
  cq->fd = fd;
  cq->thread_safe = object<Domain>(domain).thread_safe;
  *result = cq;
  return 0;
}

// RMA

ssize_t complete(fid_ep *fid, void *context, uint64_t direction) {
  Cq &cq = *object<Endpoint>(fid).tx_cq;
  auto lock = cq.lock_rma();
  cq.rma.push_back({context, FI_RMA | direction, 0, nullptr, 0, 0});
  cq.fire();
  return 0;
}

template <uint64_t direction, class Pointer>
ssize_t rma_buffer(fid_ep *fid, Pointer, size_t, void *, fi_addr_t, uint64_t, uint64_t, void *context) {
  return complete(fid, context, direction);
}

template <uint64_t direction> ssize_t rma_message(fid_ep *fid, const fi_msg_rma *message, uint64_t) {
  return message->iov_count > 1 || message->rma_iov_count != 1 ? -FI_EINVAL : complete(fid, message->context, direction);
}

fi_ops_rma rma_ops{sizeof(fi_ops_rma), rma_buffer<FI_READ>,   unsupported, rma_message<FI_READ>, rma_buffer<FI_WRITE>,
                   unsupported,        rma_message<FI_WRITE>, unsupported, unsupported,          unsupported};

// Messages

void match(Endpoint &endpoint) {
  for (; !endpoint.receives.empty() && !endpoint.unexpected.empty(); endpoint.unexpected.pop_front()) {
    Receive &receive = endpoint.receives.front();
    const std::vector<char> &message = endpoint.unexpected.front();
    size_t length = std::min(message.size(), receive.length), lost = message.size() - length;
    char *at = receive.buffer;
    receive.buffer = std::copy_n(message.data(), length, at);
    receive.length -= length;
    bool last = !receive.multi || receive.length < endpoint.min_multi_recv;
    endpoint.rx_cq->report(receive.context, FI_RECV | (receive.multi && last ? FI_MULTI_RECV : 0), lost ? FI_ETRUNC : 0, at, length, lost);
    if (last) endpoint.receives.pop_front();
  }
}

ssize_t post_receive(fid_ep *fid, void *buffer, size_t length, void *context, uint64_t flags) {
  std::lock_guard lock(slow_path);
  object<Endpoint>(fid).receives.push_back({static_cast<char *>(buffer), length, context, bool(flags & FI_MULTI_RECV)});
  match(object<Endpoint>(fid));
  return 0;
}

ssize_t receive_buffer(fid_ep *fid, void *buffer, size_t length, void *, fi_addr_t, void *context) {
  return post_receive(fid, buffer, length, context, object<Endpoint>(fid).rx_flags);
}

ssize_t receive_message(fid_ep *fid, const fi_msg *message, uint64_t flags) {
  if (message->iov_count != 1) return -FI_EINVAL;
  return post_receive(fid, message->msg_iov->iov_base, message->msg_iov->iov_len, message->context, flags);
}

ssize_t send_buffer(fid_ep *fid, const void *buffer, size_t length, void *, fi_addr_t address, void *context) {
  Endpoint &endpoint = object<Endpoint>(fid);
  std::lock_guard lock(slow_path);
  if (address >= endpoint.av->names.size()) return -FI_EINVAL;
  auto peer = endpoints.find(endpoint.av->names[address]);
  endpoint.tx_cq->report(context, FI_SEND, peer == endpoints.end() ? FI_EHOSTUNREACH : 0);
  if (peer == endpoints.end()) return 0;
  auto *bytes = static_cast<const char *>(buffer);
  peer->second->unexpected.emplace_back(bytes, bytes + length);
  match(*peer->second);
  return 0;
}

ssize_t send_message(fid_ep *fid, const fi_msg *message, uint64_t) {
  if (message->iov_count != 1) return -FI_EINVAL;
  return send_buffer(fid, message->msg_iov->iov_base, message->msg_iov->iov_len, nullptr, message->addr, message->context);
}

fi_ops_msg message_ops{sizeof(fi_ops_msg), receive_buffer, unsupported, receive_message, send_buffer,
                       unsupported,        send_message,   unsupported, unsupported,     unsupported};

// Endpoints

int bind_endpoint(fid_t fid, fid_t to, uint64_t flags) {
  Endpoint &endpoint = object<Endpoint>(fid);
  if (to->fclass == FI_CLASS_AV) return endpoint.av = &object<Av>(to), 0;
  if (to->fclass != FI_CLASS_CQ || flags & FI_SELECTIVE_COMPLETION) return -FI_ENOSYS;
  if (flags & FI_TRANSMIT) endpoint.tx_cq = &object<Cq>(to);
  if (flags & FI_RECV) endpoint.rx_cq = &object<Cq>(to);
  return 0;
}

int control_endpoint(fid_t fid, int command, void *) {
  Endpoint &endpoint = object<Endpoint>(fid);
  if (command != FI_ENABLE) return -FI_ENOSYS;
  return !endpoint.av ? -FI_ENOAV : !endpoint.tx_cq || !endpoint.rx_cq ? -FI_ENOCQ : 0;
}

ssize_t cancel(fid_t fid, void *context) {
  Endpoint &endpoint = object<Endpoint>(fid);
  std::lock_guard lock(slow_path);
  auto found = std::ranges::find(endpoint.receives, context, &Receive::context);
  if (found == endpoint.receives.end()) return -FI_ENOENT;
  endpoint.rx_cq->report(context, FI_RECV | (found->multi ? FI_MULTI_RECV : 0), FI_ECANCELED);
  endpoint.receives.erase(found);
  return 0;
}

int set_option(fid_t fid, int level, int option, const void *value, size_t) {
  if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  object<Endpoint>(fid).min_multi_recv = *static_cast<const size_t *>(value);
  return 0;
}

int get_name(fid_t fid, void *name, size_t *size) {
  bool fits = *size >= sizeof(Name);
  if (fits) memcpy(name, &object<Endpoint>(fid).name, sizeof(Name));
  *size = sizeof(Name);
  return fits ? 0 : -FI_ETOOSMALL;
}

fi_ops endpoint_fid_ops{sizeof(fi_ops), destroy<Endpoint>, bind_endpoint, control_endpoint, unsupported, nullptr, unsupported};
fi_ops_ep endpoint_ops{sizeof(fi_ops_ep), cancel, unsupported, set_option, unsupported, unsupported, unsupported, unsupported};
fi_ops_cm naming_ops{sizeof(fi_ops_cm), unsupported, get_name,    unsupported, unsupported,
                     unsupported,       unsupported, unsupported, unsupported, unsupported};

int open_endpoint(fid_domain *, fi_info *info, fid_ep **result, void *context) {
  static uint32_t opened;
  auto *endpoint = new Endpoint();
  endpoint->fid = {FI_CLASS_EP, context, &endpoint_fid_ops};
  endpoint->ops = &endpoint_ops;
  endpoint->cm = &naming_ops;
  endpoint->msg = &message_ops;
  endpoint->rma = &rma_ops;
  endpoint->rx_flags = info->rx_attr->op_flags;
  std::lock_guard lock(slow_path);
  endpoint->name = Name(getpid()) << 32 | ++opened;
  *result = endpoints[endpoint->name] = endpoint;
  return 0;
}

// Addresses and memory

int insert_names(fid_av *fid, const void *names, size_t count, fi_addr_t *addresses, uint64_t, void *) {
  std::vector<Name> &table = object<Av>(fid).names;
  std::lock_guard lock(slow_path);
  for (size_t index = 0; index < count; index++) {
    if (addresses) addresses[index] = table.size();
    memcpy(&table.emplace_back(), static_cast<const char *>(names) + index * sizeof(Name), sizeof(Name));
  }
  return int(count);
}

int remove_names(fid_av *, fi_addr_t *, size_t, uint64_t) { return 0; }

// The tables of operations grow from release to release, so these are filled by name.
int open_av(fid_domain *, fi_av_attr *, fid_av **result, void *context) {
  static fi_ops_av ops = [] {
    fi_ops_av table{};
    table.size = sizeof table;
    table.insert = insert_names;
    table.remove = remove_names;
    table.lookup = unsupported;
    return table;
  }();
  auto *av = new Av();
  av->fid = {FI_CLASS_AV, context, &plain_ops<Av>};
  av->ops = &ops;
  *result = av;
  return 0;
}

int register_buffer(fid_t, const void *, size_t, uint64_t, uint64_t, uint64_t key, uint64_t, fid_mr **result, void *context) {
  *result = new fid_mr{{FI_CLASS_MR, context, &plain_ops<fid_mr>}, nullptr, key};
  return 0;
}

int register_attr(fid_t fid, const fi_mr_attr *attr, uint64_t, fid_mr **result) {
  return register_buffer(fid, nullptr, 0, 0, 0, attr->requested_key, 0, result, attr->context);
}

fi_ops_mr registration_ops{sizeof(fi_ops_mr), register_buffer, unsupported, register_attr};

// The provider

int open_domain(fid_fabric *, fi_info *info, fid_domain **result, void *context) {
  static fi_ops_domain ops = [] {
    fi_ops_domain table{};
    table.size = sizeof table;
    table.av_open = open_av;
    table.cq_open = open_cq;
    table.endpoint = open_endpoint;
    return table;
  }();
  auto *domain = new Domain();
  domain->fid = {FI_CLASS_DOMAIN, context, &plain_ops<Domain>};
  domain->ops = &ops;
  domain->mr = &registration_ops;
  domain->thread_safe = info->domain_attr->threading == FI_THREAD_SAFE;
  *result = domain;
  return 0;
}

fi_ops_fabric fabric_ops{sizeof(fi_ops_fabric), open_domain, unsupported, unsupported, unsupported, try_wait, unsupported};

int open_fabric(fi_fabric_attr *, fid_fabric **result, void *context) {
  *result = new fid_fabric{{FI_CLASS_FABRIC, context, &plain_ops<fid_fabric>}, &fabric_ops, 0};
  return 0;
}

bool matches(const fi_info &hints) {
  const fi_ep_attr *endpoint = hints.ep_attr;
  return !(hints.caps & ~(caps | FI_HMEM)) && (!endpoint || endpoint->type == FI_EP_UNSPEC || endpoint->type == FI_EP_RDM) &&
         (!hints.tx_attr || hints.tx_attr->iov_limit <= 1);
}

fi_info *describe(const std::string &name, const fi_info *hints) {
  fi_info *info = fi_allocinfo();
  if (!info) abort();
  fi_tx_attr &tx = *info->tx_attr;
  fi_rx_attr &rx = *info->rx_attr;
  fi_domain_attr &domain = *info->domain_attr;
  if (hints && hints->tx_attr) tx = *hints->tx_attr;
  if (hints && hints->rx_attr) rx = *hints->rx_attr;
  info->caps = tx.caps = rx.caps = caps | (hints ? hints->caps : 0);
  tx.mode = rx.mode = tx.inject_size = 0;
  tx.iov_limit = tx.rma_iov_limit = rx.iov_limit = domain.mr_iov_limit = 1;
  if (!tx.size) tx.size = queue_size;
  if (!rx.size) rx.size = queue_size;
  info->ep_attr->type = FI_EP_RDM;
  info->ep_attr->max_msg_size = UINT32_MAX;
  info->fabric_attr->name = strdup("null");
  domain.name = strdup(name.c_str());
  domain.threading = hints && hints->domain_attr && hints->domain_attr->threading ? hints->domain_attr->threading : FI_THREAD_SAFE;
  domain.control_progress = domain.data_progress = FI_PROGRESS_AUTO;
  domain.resource_mgmt = FI_RM_ENABLED;
  domain.mr_key_size = sizeof(uint64_t);
  return info;
}

int get_info(uint32_t, const char *, const char *, uint64_t, const fi_info *hints, fi_info **result) {
  if (hints && !matches(*hints)) return -FI_ENODATA;
  const char *wanted = hints && hints->domain_attr ? hints->domain_attr->name : nullptr;
  *result = nullptr;
  for (int index = domains - 1; index >= 0; index--) {
    std::string name = "null" + std::to_string(index);
    if (wanted && wanted != name) continue;
    fi_info *info = describe(name, hints);
    info->next = std::exchange(*result, info);
  }
  return *result ? 0 : -FI_ENODATA;
}

} // namespace

extern "C" [[gnu::visibility("default")]] fi_provider *fi_prov_ini() {
  static fi_provider provider{FI_VERSION(1, 0), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), {}, "null", get_info, open_fabric, [] {}};
  return &provider;
}
