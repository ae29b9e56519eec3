// The address vector: counted entries, whose indexes are reused.
#include "objects.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace cxi {

Av::Entry &Av::at(fi_addr_t address, const char *call) {
  if (address >= entries.size() || !entries[address].references)
    broken(16, domain->nic, "%s uses address %lu, which is not in the AV", call, address);
  return entries[address];
}

namespace {

Name name_at(const void *names, size_t index) {
  Name name;
  memcpy(&name, static_cast<const char *>(names) + index * sizeof name, sizeof name);
  name.unused = name.vni = 0;
  return name;
}

fi_addr_t insert_name(Av &av, Name name) {
  auto [known, fresh] = av.indexes.try_emplace(name.id(), av.entries.size());
  if (fresh) {
    if (av.free_indexes.empty()) av.entries.emplace_back();
    else known->second = av.free_indexes.extract(av.free_indexes.begin()).value();
    av.entries[known->second].name = name;
  }
  av.entries[known->second].references++;
  return known->second;
}

int insert_names(fid_av *fid, const void *names, size_t count, fi_addr_t *addresses, uint64_t flags, void *) {
  Av &av = object<Av>(fid);
  if ((count && !names) || flags & ~FI_MORE) return -FI_EINVAL;
  Call call("fi_av_insert", *av.domain);
  for (size_t index = 0; index < count; index++) {
    fi_addr_t address = insert_name(av, name_at(names, index));
    if (addresses) addresses[index] = address;
  }
  return int(count);
}

int remove_names(fid_av *fid, fi_addr_t *addresses, size_t count, uint64_t flags) {
  Av &av = object<Av>(fid);
  if (flags) return -FI_EINVAL;
  Call call("fi_av_remove", *av.domain);
  for (size_t index = 0; index < count; index++) {
    Av::Entry &entry = av.at(addresses[index], "fi_av_remove");
    if (--entry.references) continue;
    av.indexes.erase(entry.name.id());
    av.free_indexes.insert(addresses[index]);
  }
  return 0;
}

int look_up_name(fid_av *fid, fi_addr_t address, void *name, size_t *size) {
  Av &av = object<Av>(fid);
  Call call("fi_av_lookup", *av.domain);
  memcpy(name, &av.at(address, "fi_av_lookup").name, std::min(*size, sizeof(Name)));
  *size = sizeof(Name);
  return 0;
}

const char *print_name(fid_av *, const void *name, char *text, size_t *size) {
  *size = snprintf(text, *size, "fi_addr_cxi://0x%08x", name_at(name, 0).id()) + 1;
  return text;
}

int close_av(fid_t fid) {
  Av &av = object<Av>(fid);
  Call call("fi_close of an AV", *av.domain);
  if (av.endpoints) return -FI_EBUSY;
  av.domain->children--;
  delete &av;
  return 0;
}

fi_ops av_fid_ops{sizeof(fi_ops), close_av, unsupported, unsupported, unsupported, nullptr, unsupported};
fi_ops_av av_ops{sizeof(fi_ops_av), insert_names, unsupported, unsupported, remove_names, look_up_name,
                 print_name,        unsupported,  unsupported, unsupported, unsupported};

} // namespace

int open_av(fid_domain *fid, fi_av_attr *attr, fid_av **result, void *context) {
  Domain &domain = object<Domain>(fid);
  if (!attr || attr->rx_ctx_bits) return -FI_EINVAL;
  if (attr->name) return -FI_ENOSYS;
  Call call("fi_av_open", domain);
  if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
  auto *av = new Av();
  av->fid = {FI_CLASS_AV, context, &av_fid_ops};
  av->ops = &av_ops;
  av->domain = &domain;
  domain.children++;
  *result = av;
  return 0;
}

} // namespace cxi
