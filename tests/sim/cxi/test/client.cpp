#include "client.hpp"

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <poll.h>
#include <string>
#include <sys/wait.h>

namespace {

constexpr int set_optimized_mrs = -(0xccc << 16) + 5, set_key_cache = -(0xccc << 16) + 7;
constexpr int set_rnr_retry_time = -(0xccc << 16) + 9;
constexpr uint32_t first_service = 5;

struct ExtensionOps {
  void *read_counter, *topology;
  int (*enable_hybrid_descriptors)(fid_t, bool);
};

} // namespace

fi_info *new_hints(const Options &options) {
  fi_info *hints = fi_allocinfo();
  hints->caps = options.caps;
  hints->ep_attr->type = FI_EP_RDM;
  if (options.rnr) hints->ep_attr->protocol = FI_PROTO_CXI_RNR;
  hints->tx_attr->msg_order = options.order;
  hints->tx_attr->size = options.tx_size;
  fi_domain_attr &domain = *hints->domain_attr;
  domain.threading = options.threading;
  domain.mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | (options.client_keys ? 0 : FI_MR_PROV_KEY);
  if (options.vni) {
    domain.auth_key = reinterpret_cast<uint8_t *>(new uint32_t[2]{first_service + options.nic, options.vni});
    domain.auth_key_size = 8;
  }
  return hints;
}

int get_info(const fi_info *hints, fi_info **info) { return fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, info); }

Client::Client(const Options &options) {
  fi_info *hints = new_hints(options);
  hints->domain_attr->name = strdup(("cxi" + std::to_string(options.nic)).c_str());
  OK(get_info(hints, &info));
  OK(fi_fabric(info->fabric_attr, &fabric, nullptr));
  OK(fi_domain(fabric, info, &domain, nullptr));
  if (!options.client_keys) {
    bool cached = options.cached_keys, optimized = options.optimized_keys;
    OK(fi_control(&domain->fid, set_key_cache, &cached));
    OK(fi_control(&domain->fid, set_optimized_mrs, &optimized));
  }
  void *extension;
  OK(fi_open_ops(&domain->fid, "dom_ops_v3", 0, &extension, nullptr));
  OK(static_cast<ExtensionOps *>(extension)->enable_hybrid_descriptors(&domain->fid, options.hybrid));

  fi_av_attr av_attr{};
  fi_cq_attr cq_attr{};
  cq_attr.format = FI_CQ_FORMAT_TAGGED;
  cq_attr.size = options.cq_size;
  cq_attr.wait_obj = FI_WAIT_FD;
  OK(fi_av_open(domain, &av_attr, &av, nullptr));
  OK(fi_cq_open(domain, &cq_attr, &cq, nullptr));
  info->tx_attr->tclass = options.traffic_class;
  OK(fi_endpoint(domain, info, &endpoint, nullptr));
  OK(fi_ep_bind(endpoint, &av->fid, 0));
  OK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
  if (options.enable) OK(fi_enable(endpoint));
}

uint64_t Client::name() {
  uint64_t name;
  size_t size = sizeof name;
  OK(fi_getname(&endpoint->fid, &name, &size));
  EQUAL(size, sizeof name);
  return name;
}

fi_addr_t Client::address(uint64_t name) {
  fi_addr_t address;
  EQUAL(fi_av_insert(av, &name, 1, &address, 0, nullptr), 1);
  return address;
}

int Client::try_register(const void *buffer, size_t length, uint64_t access, fid_mr **mr, uint64_t key) {
  return fi_mr_reg(domain, buffer, length, access, 0, key, 0, mr, nullptr);
}

fid_mr *Client::enabled_mr(const void *buffer, size_t length, uint64_t access, uint64_t key) {
  fid_mr *mr;
  OK(try_register(buffer, length, access, &mr, key));
  OK(fi_mr_bind(mr, &endpoint->fid, 0));
  OK(fi_mr_enable(mr));
  return mr;
}

Target Client::expose(const void *buffer, size_t length, uint64_t access) {
  return {name(), fi_mr_key(enabled_mr(buffer, length, access))};
}

ssize_t Client::retry(const std::function<ssize_t()> &post) {
  ssize_t result;
  CHECK(eventually([&] { return (result = post()) != -FI_EAGAIN || (poll(), false); }));
  return result;
}

ssize_t Client::write(const void *buffer, size_t length, Target to, uint64_t offset, uint64_t flags, void *descriptor) {
  iovec local{const_cast<void *>(buffer), length};
  fi_rma_iov remote{offset, length, to.key};
  fi_msg_rma message{&local, &descriptor, 1, address(to.name), &remote, 1, local.iov_base, 0};
  return retry([&] { return fi_writemsg(endpoint, &message, flags | FI_COMPLETION); });
}

ssize_t Client::read(void *buffer, size_t length, Target from, uint64_t offset) {
  return retry([&] { return fi_read(endpoint, buffer, length, nullptr, address(from.name), offset, from.key, buffer); });
}

ssize_t Client::send(const void *buffer, size_t length, uint64_t to) {
  return retry([&] { return fi_send(endpoint, buffer, length, nullptr, address(to), const_cast<void *>(buffer)); });
}

ssize_t Client::receive(void *buffer, size_t length, uint64_t flags) {
  iovec local{buffer, length};
  fi_msg message{&local, nullptr, 1, FI_ADDR_UNSPEC, buffer, 0};
  return fi_recvmsg(endpoint, &message, flags | FI_COMPLETION);
}

ssize_t Client::send_tagged(const void *buffer, size_t length, uint64_t to, uint64_t tag, void *descriptor, uint64_t flags) {
  iovec local{const_cast<void *>(buffer), length};
  fi_msg_tagged message{&local, &descriptor, 1, address(to), tag, 0, local.iov_base, 0};
  return retry([&] { return fi_tsendmsg(endpoint, &message, flags | FI_COMPLETION); });
}

ssize_t Client::receive_tagged(void *buffer, size_t length, uint64_t tag, uint64_t ignore, void *descriptor) {
  return fi_trecv(endpoint, buffer, length, descriptor, FI_ADDR_UNSPEC, tag, ignore, buffer);
}

int Client::set_retry_time(uint64_t microseconds) { return fi_set_val(&endpoint->fid, set_rnr_retry_time, &microseconds); }

int Client::try_wait() {
  fid *waited = &cq->fid;
  return fi_trywait(fabric, &waited, 1);
}

bool Client::fires(int milliseconds) {
  pollfd wait{-1, POLLIN, 0};
  OK(fi_control(&cq->fid, FI_GETWAIT, &wait.fd));
  return ::poll(&wait, 1, milliseconds) == 1;
}

bool Client::poll() {
  fi_cq_err_entry entry{};
  ssize_t count = fi_cq_read(cq, &entry, 1);
  if (count == -FI_EAGAIN) return false;
  EQUAL(count == -FI_EAVAIL ? fi_cq_readerr(cq, &entry, 0) : count, 1);
  completed.push_back(entry);
  return true;
}

fi_cq_err_entry Client::next() {
  CHECK(eventually([&] { return !completed.empty() || poll(); }));
  fi_cq_err_entry entry = completed.front();
  completed.pop_front();
  return entry;
}

bool Client::stays_quiet() {
  for (int round = 0; round < 20; round++, sleep_ms(1)) poll();
  return completed.empty();
}

int Client::written(const void *buffer, size_t length, Target to, uint64_t offset) {
  OK(write(buffer, length, to, offset));
  return next().err;
}

Peer spawn_peer(char *buffer, size_t length, const Options &options, const std::function<void()> &prepare) {
  Target &target = shared<Target>();
  pid_t pid = spawn([&] {
    prepare();
    target = (new Client(options))->expose(buffer, length);
  });
  return {pid, target};
}

sim_cxi_counters counters(int pid, int nic) {
  sim_cxi_counters read;
  OK(sim_cxi_read_counters(pid, nic, &read));
  return read;
}

bool is_link_error(const fi_cq_err_entry &entry) {
  return (entry.err == FI_EHOSTUNREACH && entry.prov_errno == 2) || (entry.err == FI_EIO && entry.prov_errno == 54);
}

void suspend(pid_t child) {
  OK(kill(child, SIGSTOP));
  EQUAL(waitpid(child, nullptr, WUNTRACED), child);
}

char *patterned(size_t length) {
  char *bytes = pages(length);
  for (size_t index = 0; index < length; index++) bytes[index] = char(index % 251 + 1);
  return bytes;
}
