// The domain: its service, and cxi's extensions.
#include "objects.hpp"

#include <cstring>

namespace cxi {
namespace {

constexpr uint64_t address_contexts = 1022;

enum DomainOption {
  set_match_events = -(0xccc << 16) + 3,
  get_match_events,
  set_optimized_mrs,
  get_optimized_mrs,
  set_key_cache,
  get_key_cache,
};

int set_option(fid_t fid, bool Domain::*option, bool value) {
  if (fid->fclass != FI_CLASS_DOMAIN) return -FI_EINVAL;
  Domain &domain = object<Domain>(fid);
  Call call("a domain option", domain);
  if (!domain.provider_keys && (option == &Domain::optimized_mrs || option == &Domain::key_cache)) return -FI_EINVAL;
  domain.*option = value;
  return 0;
}

int control_domain(fid_t fid, int command, void *argument) {
  if (!argument) return -FI_EINVAL;
  const Domain &domain = object<Domain>(fid);
  bool &value = *static_cast<bool *>(argument);
  switch (command) {
  case set_match_events: return set_option(fid, &Domain::match_events, value);
  case set_optimized_mrs: return set_option(fid, &Domain::optimized_mrs, value);
  case set_key_cache: return set_option(fid, &Domain::key_cache, value);
  case get_match_events: value = domain.match_events; return 0;
  case get_optimized_mrs: value = domain.optimized_mrs; return 0;
  case get_key_cache: value = domain.key_cache; return 0;
  default: return -FI_EINVAL;
  }
}

template <bool Domain::*option> int enable_option(fid_t fid, bool value) { return set_option(fid, option, value); }

// cxi's struct fi_cxi_dom_ops.
struct {
  int (*read_counter)(fid_t, unsigned, uint64_t *, timespec *) = unsupported;
  int (*topology)(fid_t, unsigned *, unsigned *, unsigned *) = unsupported;
  int (*enable_hybrid_descriptors)(fid_t, bool) = enable_option<&Domain::hybrid_descriptors>;
  ssize_t (*unexpected_messages)(fid_ep *, void *, size_t, fi_addr_t *, size_t *) = unsupported;
  int (*deferred_queue_depth)(fid_t, size_t *) = unsupported;
  int (*enable_match_events)(fid_t, bool) = enable_option<&Domain::match_events>;
  int (*enable_optimized_mrs)(fid_t, bool) = enable_option<&Domain::optimized_mrs>;
} extension_ops;

int open_extension(fid_t, const char *name, uint64_t, void **ops, void *) {
  if (strncmp(name, "dom_ops_v", 9) || name[9] < '1' || name[9] > '6' || name[10]) return -FI_EINVAL;
  *ops = &extension_ops;
  return 0;
}

int close_domain(fid_t fid) {
  Domain &domain = object<Domain>(fid);
  {
    Call call("fi_close of the domain", domain);
    if (domain.children) return -FI_EBUSY;
  }
  adjust(domain.nic, open_domains, -1);
  domain.fabric->domains--;
  delete &domain;
  stop_nic_thread();
  return 0;
}

fi_ops domain_fid_ops{sizeof(fi_ops), close_domain, unsupported, control_domain, open_extension, nullptr, unsupported};
fi_ops_domain domain_ops{sizeof(fi_ops_domain), open_av,     open_cq,     open_endpoint, unsupported, unsupported,
                         unsupported,           unsupported, unsupported, unsupported,   unsupported, unsupported};

} // namespace

int open_domain(fid_fabric *fabric, fi_info *info, fid_domain **result, void *context) {
  if (!info || !info->src_addr || !acceptable(*info)) return -FI_EINVAL;
  Name source = *static_cast<Name *>(info->src_addr);
  if (!source.exists() || source.node_index() != settings().node) return -FI_ENODEV;
  unsigned nic = source.nic_index();
  if (!auth_keys_valid(*info, nic)) return -FI_EINVAL;

  AuthKey auth_key;
  if (info->domain_attr->auth_key) {
    memcpy(&auth_key, info->domain_attr->auth_key, sizeof auth_key);
  } else {
    if (!info->nic) return -FI_EINVAL;
    Service service = launcher_service(nic);
    if (!service.id) return -FI_ENOSYS;
    auth_key = {service.id, service.vnis[0]};
  }

  if (static std::atomic<unsigned> opened; opened++ && settings().monitor_fails && has_rocr() && settings().gpu_monitor)
    broken(19, nic, "the host's memory monitor did not start, so a second domain crashes in ROCr's");
  start_nic_thread();
  if (!reserve(nic, open_domains, 1, address_contexts)) {
    stop_nic_thread();
    return -FI_EINVAL;
  }
  auto *domain = new Domain();
  domain->fid = {FI_CLASS_DOMAIN, context, &domain_fid_ops};
  domain->ops = &domain_ops;
  domain->mr = &registration_ops;
  domain->fabric = &object<Fabric>(fabric);
  domain->fabric->domains++;
  domain->nic = nic;
  domain->auth_key = auth_key;
  domain->threading = info->domain_attr->threading ? info->domain_attr->threading : FI_THREAD_SAFE;
  domain->hmem = info->caps & FI_HMEM;
  domain->provider_keys = info->domain_attr->mr_mode & FI_MR_PROV_KEY;
  domain->optimized_mrs = settings().optimized_mrs;
  domain->key_cache = settings().key_cache;
  domain->match_events = settings().match_events;
  // cxi starts the sequence from the clock, so no two domains are alike.
  domain->key_sequence = Random(new_ticket()).below(UINT32_MAX);
  *result = domain;
  return 0;
}

} // namespace cxi
