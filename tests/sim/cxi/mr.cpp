// Memory regions: register, bind, enable, close; and the kinds of key.
#include "objects.hpp"

#include <unistd.h>

namespace cxi {
namespace {

constexpr unsigned max_remote_mrs = 65535;
constexpr uint64_t max_table_entries = 2048;

bool is_remote(uint64_t access) { return access & (FI_REMOTE_READ | FI_REMOTE_WRITE); }

uint64_t provider_key(Mr &mr) {
  Domain &domain = *mr.domain;
  if (mr.mapping->cached() && domain.key_cache && !mr.counts_events)
    return key::provider | key::cached | (domain.optimized_mrs ? key::optimized : 0) | reinterpret_cast<uint64_t>(mr.buffer) << 3;

  uint64_t id = domain.free_mr_ids.empty() ? domain.next_mr_id++ : domain.free_mr_ids.back();
  if (!domain.free_mr_ids.empty()) domain.free_mr_ids.pop_back();
  mr.has_id = true;
  mr.has_table_entry =
      domain.optimized_mrs && id < key::optimized_provider_ids && reserve(domain.nic, table_entries, 1, max_table_entries);
  uint64_t sequence = ++domain.key_sequence & key::sequence_mask;
  return key::provider | (mr.has_table_entry ? key::optimized : 0) | sequence << key::sequence_shift | id;
}

void disable_mr(Mr &mr) {
  Domain &domain = *mr.domain;
  // An optimized MR has a portal of its own, and freeing that cancels what is arriving.
  if (mr.region && mr.has_table_entry) revoke(*mr.region);
  else if (mr.region) close_region(*mr.region, mr.mapping);
  if (mr.has_id) domain.free_mr_ids.push_back(mr.key & key::id_mask);
  if (mr.has_list_entry) adjust(domain.nic, list_entries, -1);
  if (mr.has_list_entry && !mr.has_table_entry) mr.endpoint->match_list--;
  if (mr.has_table_entry) adjust(domain.nic, table_entries, -1);
  if (domain.provider_keys) mr.key = FI_KEY_NOTAVAIL;
  mr.region = nullptr;
  mr.enabled = mr.has_id = mr.has_list_entry = mr.has_table_entry = false;
}

// An append that fails disables its list, and up to SHS 14.0.0 nothing enables it again. Standard MRs
// share their endpoint's list, while an optimized one has its own.
bool take_list_entry(Mr &mr) {
  Endpoint &endpoint = *mr.endpoint;
  bool standard = !mr.has_table_entry;
  if (standard && endpoint.match_list_stuck) return false;
  mr.has_list_entry = reserve(endpoint.nic(), list_entries, 1, settings().list_entries);
  if (standard && mr.has_list_entry) endpoint.match_list++;
  else if (standard) endpoint.match_list_stuck = true;
  return mr.has_list_entry;
}

void call_driver(Endpoint &endpoint, Lock &lock) {
  endpoint.in_driver = true;
  lock.unlock();
  usleep(settings().mr_close_ns / microsecond);
  lock.lock();
  endpoint.in_driver = false;
  host().changed.notify_all();
}

bool enable_mr(Mr &mr) {
  unsigned nic = mr.domain->nic;
  if (mr.domain->provider_keys) mr.key = provider_key(mr);
  else if (key::is_optimized(mr.key) && !(mr.has_table_entry = reserve(nic, table_entries, 1, max_table_entries))) return false;
  if (!(mr.key & key::cached) && !take_list_entry(mr)) return false;
  mr.region = expose(mr.endpoint->name, mr.endpoint->ticket, mr.key, mr.mapping->for_nic(mr.buffer), mr.length, mr.access);
  return mr.enabled = mr.region;
}

int control_mr(fid_t fid, int command, void *) {
  Mr &mr = object<Mr>(fid);
  if (command != FI_ENABLE || !mr.endpoint) return -FI_EINVAL;
  Call call("fi_mr_enable", *mr.endpoint);
  if (mr.enabled || !is_remote(mr.access) || enable_mr(mr)) return 0;
  disable_mr(mr);
  return -FI_ENOSPC;
}

int bind_mr(fid_t fid, fid_t to, uint64_t) {
  Mr &mr = object<Mr>(fid);
  if (to->fclass != FI_CLASS_EP) return -FI_EINVAL;
  Endpoint &endpoint = object<Endpoint>(to);
  Call call("fi_mr_bind", endpoint);
  if (mr.endpoint || endpoint.domain != mr.domain || !endpoint.ticket) return -FI_EINVAL;
  mr.endpoint = &endpoint;
  endpoint.bound_mrs++;
  return 0;
}

int close_mr(fid_t fid) {
  Mr &mr = object<Mr>(fid);
  Domain &domain = *mr.domain;
  Call call("fi_close of an MR", domain, mr.endpoint);
  if (mr.operations)
    broken(10, domain.nic, "the MR at %p is closed before the completion of %u operations on it", mr.buffer, mr.operations);
  bool was_linked = mr.has_list_entry;
  disable_mr(mr);
  if (was_linked && settings().mr_close_ns) call_driver(*mr.endpoint, call.lock);
  if (mr.endpoint) mr.endpoint->bound_mrs--;
  if (is_remote(mr.access)) {
    domain.remote_mrs--;
    domain.client_keys.erase(mr.key);
  }
  domain.descriptors.erase(mr.mem_desc);
  domain.children--;
  adjust(domain.nic, open_mrs, -1);
  delete &mr;
  return 0;
}

fi_ops mr_fid_ops{sizeof(fi_ops), close_mr, bind_mr, control_mr, unsupported, nullptr, unsupported};

int register_attr(fid_t fid, const fi_mr_attr *attr, uint64_t flags, fid_mr **result) {
  if (fid->fclass != FI_CLASS_DOMAIN || !attr || !attr->iov_count) return -FI_EINVAL;
  if (attr->iov_count != 1) return -FI_ENOSYS;
  Domain &domain = object<Domain>(fid);
  if (flags & FI_MR_DMABUF) broken(7, domain.nic, "FI_MR_DMABUF is not checked, so the dmabuf would be read as an iovec");
  Call call("fi_mr_regattr", domain);

  bool remote = is_remote(attr->access), client_key = remote && !domain.provider_keys;
  if (remote && domain.remote_mrs == max_remote_mrs) return -FI_ENOSPC;
  if (client_key && attr->requested_key > UINT32_MAX) return -FI_EKEYREJECTED;
  if (client_key && domain.client_keys.count(attr->requested_key)) return -FI_ENOKEY;
  auto mr = std::make_unique<Mr>();
  mr->buffer = attr->mr_iov->iov_base;
  mr->length = attr->mr_iov->iov_len;
  if (int error = Mapping::create(domain.nic, domain.hmem, mr->buffer, mr->length, mr->mapping)) return error;

  mr->fid = {FI_CLASS_MR, attr->context, &mr_fid_ops};
  mr->key = client_key ? attr->requested_key : FI_KEY_NOTAVAIL;
  // Never reused, unlike an address, so that a stale descriptor is always caught.
  mr->mem_desc = reinterpret_cast<void *>(0xde5cull << 48 | ++host().descriptors_made << 4);
  mr->domain = &domain;
  mr->access = attr->access;
  mr->counts_events = domain.match_events || flags & FI_RMA_EVENT;
  if (client_key) domain.client_keys.insert(mr->key);
  domain.descriptors[mr->mem_desc] = mr.get();
  domain.remote_mrs += remote;
  domain.children++;
  adjust(domain.nic, open_mrs, 1);
  *result = mr.release();
  return 0;
}

int register_iov(fid_t fid, const iovec *iov, size_t count, uint64_t access, uint64_t, uint64_t key, uint64_t flags,
                 fid_mr **result, void *context) {
  fi_mr_attr attr{};
  attr.mr_iov = iov;
  attr.iov_count = count;
  attr.access = access;
  attr.requested_key = key;
  attr.context = context;
  return register_attr(fid, &attr, flags, result);
}

int register_buffer(fid_t fid, const void *buffer, size_t length, uint64_t access, uint64_t offset, uint64_t key,
                    uint64_t flags, fid_mr **result, void *context) {
  iovec iov{const_cast<void *>(buffer), length};
  return register_iov(fid, &iov, 1, access, offset, key, flags, result, context);
}

} // namespace

fi_ops_mr registration_ops{sizeof(fi_ops_mr), register_buffer, register_iov, register_attr};

} // namespace cxi
