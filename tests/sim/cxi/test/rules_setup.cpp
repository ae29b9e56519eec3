// Rules 1 to 8: discovery, services, registration, keys and arguments.
#include "client.hpp"

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

int matched(const std::function<void(fi_info &)> &change) {
  fi_info *hints = new_hints(), *info;
  change(*hints);
  return get_info(hints, &info);
}

TEST(rule_01_other_hints_match_nothing) {
  OK(matched([](fi_info &) {}));
  EQUAL(matched([](fi_info &hints) { hints.ep_attr->type = FI_EP_MSG; }), -FI_ENODATA);
  EQUAL(matched([](fi_info &hints) { hints.domain_attr->mr_mode &= ~FI_MR_ENDPOINT; }), -FI_ENODATA);
  EQUAL(matched([](fi_info &hints) { hints.domain_attr->data_progress = FI_PROGRESS_AUTO; }), -FI_ENODATA);
  EQUAL(matched([](fi_info &hints) { hints.tx_attr->msg_order = FI_ORDER_SAW; }), -FI_ENODATA);
  EQUAL(matched([](fi_info &hints) { hints.tx_attr->iov_limit = 2; }), -FI_ENODATA);
}

TEST(rule_01_lists_the_nics_that_are_up_with_only_what_was_asked) {
  fi_info *info;
  OK(get_info(new_hints({.caps = FI_MSG | FI_RMA}), &info));
  for (int bus : {0xc5, 0xcd, 0xd5, 0xdd}) {
    CHECK(info);
    fi_info *copy = fi_dupinfo(info);
    EQUAL(copy->nic->bus_attr->attr.pci.bus_id, bus);
    EQUAL(copy->nic->link_attr->state, FI_LINK_UP);
    EQUAL(copy->domain_attr->mr_mode, FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY);
    EQUAL(copy->caps & (FI_HMEM | FI_FENCE | FI_SOURCE | FI_RMA_EVENT), 0);
    EQUAL(copy->tx_attr->msg_order, 0);
    fi_freeinfo(copy);
    info = info->next;
  }
  CHECK(!info);
}

CAUGHT(1, rule_01_hints_without_sub_structures) {
  matched([](fi_info &hints) { hints.rx_attr = nullptr; });
}

TEST(rule_02_a_domain_needs_a_service) {
  unsetenv("SLINGSHOT_VNIS");
  fi_info *info;
  fid_fabric *fabric;
  fid_domain *domain;
  OK(get_info(new_hints(), &info));
  OK(fi_fabric(info->fabric_attr, &fabric, nullptr));
  EQUAL(fi_domain(fabric, info, &domain, nullptr), -FI_ENOSYS);
}

TEST(rule_02_two_steps_meet_only_on_the_jobs_vni) {
  auto other_step = [] { setenv("SLINGSHOT_VNIS", "1026,1024", 1); };
  Peer on_step_vni = spawn_peer(pages(page), page, {}, other_step);
  Peer on_job_vni = spawn_peer(pages(page), page, {.vni = 1024}, other_step);
  EQUAL(Client().written(pages(page), page, on_step_vni.target), FI_ENOTCONN);
  OK(Client({.vni = 1024}).written(pages(page), page, on_job_vni.target));
}

TEST(rule_03_names_and_bindings_need_an_enabled_endpoint) {
  Client client({.enable = false});
  uint64_t name;
  size_t size = sizeof name;
  fid_mr *mr;
  OK(client.try_register(pages(page), page, any_access, &mr));
  EQUAL(fi_getname(&client.endpoint->fid, &name, &size), -FI_EOPBADSTATE);
  EQUAL(fi_mr_bind(mr, &client.endpoint->fid, 0), -FI_EINVAL);
  OK(fi_enable(client.endpoint));
  EQUAL(fi_mr_enable(mr), -FI_EINVAL);
  OK(fi_mr_bind(mr, &client.endpoint->fid, 0));
  EQUAL(fi_mr_bind(mr, &client.endpoint->fid, 0), -FI_EINVAL);
  OK(fi_mr_enable(mr));
}

TEST(rule_03_an_mr_is_reached_after_enable_through_its_endpoint) {
  Client writer({.client_keys = true}), owner({.client_keys = true}), neighbour({.client_keys = true});
  fid_mr *mr;
  OK(owner.try_register(pages(page), page, any_access, &mr, 500));
  OK(fi_mr_bind(mr, &owner.endpoint->fid, 0));
  EQUAL(writer.written(pages(page), page, {owner.name(), 500}), FI_EIO);
  OK(fi_mr_enable(mr));
  EQUAL(writer.written(pages(page), page, {neighbour.name(), 500}), FI_EIO);
  OK(writer.written(pages(page), page, {owner.name(), 500}));
}

TEST(rule_04_provider_keys_come_late_and_need_all_bits) {
  Client writer, owner;
  fid_mr *mr;
  OK(owner.try_register(pages(page), page, any_access, &mr));
  OK(fi_mr_bind(mr, &owner.endpoint->fid, 0));
  EQUAL(fi_mr_key(mr), FI_KEY_NOTAVAIL);
  OK(fi_mr_enable(mr));
  EQUAL(writer.written(pages(page), page, {owner.name(), uint32_t(fi_mr_key(mr))}), FI_EIO);
  OK(writer.written(pages(page), page, {owner.name(), fi_mr_key(mr)}));
  EQUAL(fi_mr_key(owner.enabled_mr(pages(page), page, FI_WRITE)), FI_KEY_NOTAVAIL);
}

TEST(rule_04_client_keys_are_short_and_unique) {
  Client client({.client_keys = true});
  fid_mr *mr;
  EQUAL(client.try_register(pages(page), page, any_access, &mr, 1ull << 32), -FI_EKEYREJECTED);
  OK(client.try_register(pages(page), page, any_access, &mr, UINT32_MAX));
  EQUAL(client.try_register(pages(page), page, any_access, &mr, UINT32_MAX), -FI_ENOKEY);
}

TEST(rule_05_uncached_keys_guard_offsets_access_and_life) {
  Client writer, owner;
  char *source = patterned(page), *memory = pages(3 * page);
  fid_mr *mr = owner.enabled_mr(memory, 2 * page);
  Target target{owner.name(), fi_mr_key(mr)};
  EQUAL(writer.written(source, page, target, uint64_t(memory)), FI_EIO);
  EQUAL(writer.written(source, page, target, page + 1), FI_EIO);
  EQUAL(writer.written(source, page, owner.expose(memory, page, FI_REMOTE_READ)), FI_EIO);
  OK(memcmp(memory, pages(3 * page), 3 * page));
  OK(writer.written(source, page, target, page));
  OK(memcmp(memory + page, source, page));
  OK(fi_close(&mr->fid));
  owner.expose(memory, 2 * page);
  EQUAL(writer.written(source, page, target), FI_EIO);
}

TEST(rule_05_a_cached_key_works_in_bounds) {
  Client writer, owner({.cached_keys = true});
  OK(writer.written(pages(page), page, owner.expose(pages(page), page)));
}

CAUGHT(5, rule_05_a_cached_key_out_of_bounds) {
  Client writer, owner({.cached_keys = true});
  writer.written(pages(page), page, owner.expose(pages(page), page), 1);
}

void write_after_close(const Options &options) {
  Client writer, owner(options);
  fid_mr *mr = owner.enabled_mr(pages(page), page);
  Target stale{owner.name(), fi_mr_key(mr)};
  OK(fi_close(&mr->fid));
  owner.expose(pages(page), page);
  writer.written(pages(page), page, stale);
}

CAUGHT(5, rule_05_a_cached_key_after_close) { write_after_close({.cached_keys = true}); }
CAUGHT(5, rule_05_a_stale_key_of_a_reused_optimized_slot) { write_after_close({.optimized_keys = true}); }

TEST(rule_06_one_iov_under_4_gib_and_small_injects) {
  Client writer, owner;
  char *source = pages(page);
  Target target = owner.expose(pages(page), page);
  fi_addr_t peer = writer.address(target.name);
  iovec local[] = {{source, 8}, {source + 8, 8}};
  fi_rma_iov remote[] = {{0, 4, target.key}, {4, 4, target.key}};
  fi_msg_rma two_remote{local, nullptr, 1, peer, remote, 2, nullptr, 0};
  fid_mr *mr;
  EQUAL(fi_writev(writer.endpoint, local, nullptr, 2, peer, 0, target.key, nullptr), -FI_EINVAL);
  EQUAL(fi_writemsg(writer.endpoint, &two_remote, 0), -FI_EINVAL);
  EQUAL(fi_mr_regv(writer.domain, local, 2, any_access, 0, 0, 0, &mr, nullptr), -FI_ENOSYS);
  EQUAL(writer.write(source, 1ull << 32, target), -FI_EMSGSIZE);
  EQUAL(writer.write(source, 193, target, 0, FI_INJECT), -FI_EMSGSIZE);
  OK(writer.write(source, 192, target, 0, FI_INJECT));
  OK(writer.next().err);
}

CAUGHT(6, rule_06_lengths_that_differ) {
  Client client;
  Target target = client.expose(pages(page), page);
  iovec local{pages(page), 16};
  fi_rma_iov remote{0, 8, target.key};
  fi_msg_rma message{&local, nullptr, 1, client.address(target.name), &remote, 1, nullptr, 0};
  fi_writemsg(client.endpoint, &message, 0);
}

TEST(rule_07_no_cq_data_on_writes_and_no_fence_unless_asked) {
  Client writer, fencing({.caps = FI_MSG | FI_RMA | FI_FENCE}), owner;
  char *source = pages(page);
  Target target = owner.expose(pages(page), page);
  EQUAL(fi_writedata(writer.endpoint, source, page, nullptr, 1, writer.address(target.name), 0, target.key, nullptr), -FI_ENOSYS);
  EQUAL(writer.write(source, page, target, 0, FI_REMOTE_CQ_DATA), -FI_EBADFLAGS);
  EQUAL(writer.write(source, page, target, 0, FI_FENCE), -FI_EINVAL);
  for (size_t index = 0; index < 32; index++) OK(fencing.write(source + index, 1, target, 0, FI_FENCE));
  for (size_t index = 0; index < 32; index++) EQUAL(fencing.next().op_context, source + index);
}

CAUGHT(7, rule_07_registration_by_dmabuf) {
  Client client;
  fid_mr *mr;
  fi_mr_reg(client.domain, pages(page), page, any_access, 0, 0, FI_MR_DMABUF, &mr, nullptr);
}

TEST(rule_08_gpu_memory_needs_hmem_and_faults_on_the_cpu) {
  fid_mr *mr;
  char *memory = gpu_memory(page);
  EQUAL(Client({.caps = FI_MSG | FI_RMA}).try_register(memory, page, any_access, &mr), -FI_EFAULT);
  OK(Client().try_register(memory, page, any_access, &mr));
  pid_t child = fork();
  if (!child) _exit(*static_cast<volatile char *>(memory));
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  CHECK(WIFSIGNALED(status));
}

TEST(rule_08_freed_gpu_memory_leaves_the_cache) {
  Client client;
  char *source = patterned(page), *result = pages(page), *freed = nullptr;
  // The simulated ROCm maps new pages into the highest gap, which must not be the freed address.
  char *gaps = pages(8 * 2 * mebibyte);
  int reused = 0;
  for (int round = 0; round < 8; round++) {
    OK(munmap(gaps + round * 2 * mebibyte, 2 * mebibyte));
    char *memory = gpu_memory(2 * mebibyte);
    reused += memory == freed;
    // Its registration stays open, and keeps the old pages.
    OK(client.written(source, page, client.expose(memory, page)));
    gpu_copy(result, memory, page);
    OK(memcmp(result, source, page));
    gpu_free(freed = memory);
  }
  CHECK(reused > 0);
}

CAUGHT(8, rule_08_a_small_gpu_send_without_hmem) {
  Client client({.caps = FI_MSG | FI_RMA});
  client.send(gpu_memory(page), 8, client.name());
}

CAUGHT(8, rule_08_a_small_write_from_vmm_memory_to_an_optimized_key) {
  Client client({.optimized_keys = true});
  client.write(vmm_memory(2 * mebibyte), 8, client.expose(pages(page), page));
}

CAUGHT(8, rule_08_the_inside_of_a_gpu_allocation_with_the_cache_off) {
  setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
  Client().expose(gpu_memory(2 * page) + page, page);
}

struct Hybrid {
  Client writer{{.hybrid = true}}, owner;
  char *source = pages(2 * page);
  fid_mr *mr = writer.enabled_mr(source, page);
  Target target = owner.expose(pages(page), page);

  void write(size_t offset, void *descriptor) { OK(writer.write(source + offset, page, target, 0, 0, descriptor)); }
};

TEST(rule_08_a_live_covering_descriptor_is_accepted) {
  Hybrid hybrid;
  hybrid.write(0, fi_mr_desc(hybrid.mr));
  OK(hybrid.writer.next().err);
  OK(fi_close(&hybrid.mr->fid));
}

CAUGHT(8, rule_08_a_descriptor_too_short) {
  Hybrid hybrid;
  hybrid.write(1, fi_mr_desc(hybrid.mr));
}

CAUGHT(8, rule_08_a_descriptor_of_another_domain) {
  Hybrid hybrid;
  hybrid.write(0, fi_mr_desc(hybrid.owner.enabled_mr(hybrid.source, page)));
}

CAUGHT(8, rule_08_a_descriptor_of_a_closed_mr) {
  Hybrid hybrid;
  void *descriptor = fi_mr_desc(hybrid.mr);
  OK(fi_close(&hybrid.mr->fid));
  hybrid.write(0, descriptor);
}

} // namespace
