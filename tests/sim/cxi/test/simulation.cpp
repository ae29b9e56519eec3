// What the simulator offers beyond the rules: processes, GPU memory, faults, counters and seeds.
#include "client.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sched.h>
#include <set>
#include <thread>
#include <unistd.h>

namespace {

void exchange_with(Peer peer, const char *memory) {
  Client client({.nic = 2});
  char *source = patterned(mebibyte), *back = pages(mebibyte);
  OK(client.written(source, mebibyte, peer.target));
  OK(memcmp(memory, source, mebibyte));
  OK(client.read(back, page, peer.target, page));
  OK(client.next().err);
  OK(memcmp(back, source + page, page));
  EQUAL(counters(getpid(), 2).rma_bytes_out, mebibyte);
  EQUAL(counters(getpid(), SIM_CXI_ALL).rma_bytes_in, page);
  EQUAL(counters(peer.pid, 1).rma_bytes_in, mebibyte);
  EQUAL(counters(peer.pid, 1).rma_ops_in, 2);
  EQUAL(counters(peer.pid, 0).rma_bytes_in, 0);
}

TEST(rma_reaches_a_suspended_process_on_another_node) {
  char *memory = pages(mebibyte);
  Peer peer = spawn_peer(memory, mebibyte, {.nic = 1}, [] { setenv("SIM_CXI_NODE", "1", 1); });
  OK(kill(peer.pid, SIGSTOP));
  exchange_with(peer, memory);
}

TEST(rma_crosses_network_namespaces) {
  if (unshare(CLONE_NEWNET)) skip("making a network namespace needs CAP_SYS_ADMIN");
  char *memory = pages(mebibyte);
  exchange_with(spawn_peer(memory, mebibyte, {.nic = 1}, [] { OK(unshare(CLONE_NEWNET)); }), memory);
}

TEST(gpu_memory_moves_between_processes) {
  Target &target = shared<Target>();
  spawn([&] { target = (new Client)->expose(gpu_memory(2 * mebibyte) + page, mebibyte); });
  Client client;
  char *pattern = patterned(mebibyte), *result = pages(mebibyte), *source = gpu_memory(mebibyte), *back = gpu_memory(mebibyte);
  gpu_copy(source, pattern, mebibyte);
  OK(client.written(source, mebibyte, target));
  OK(client.read(back, mebibyte, target));
  OK(client.next().err);
  gpu_copy(result, back, mebibyte);
  OK(memcmp(result, pattern, mebibyte));
}

TEST(messages_from_several_processes_all_arrive) {
  constexpr size_t senders = 3, each = 300, largest = 3 * page;
  auto length_of = [](size_t index) { return 1 + index * 997 % largest; };
  Client receiver;
  char *source = patterned(largest), *into = pages(largest);
  uint64_t name = receiver.name();
  size_t expected = 0;
  for (size_t sender = 0; sender < senders; sender++) {
    spawn([&] {
      auto *client = new Client({.nic = unsigned(sender), .threading = FI_THREAD_SAFE});
      for (size_t index = 0; index < each; index++) OK(client->send(source, length_of(index), name));
    });
    for (size_t index = 0; index < each; index++) expected += length_of(index);
  }
  for (size_t message = 0; message < senders * each; message++) {
    memset(into, 0, largest);
    OK(receiver.receive(into, largest));
    fi_cq_err_entry entry = receiver.next();
    OK(entry.err);
    OK(memcmp(into, source, entry.len));
    expected -= entry.len;
  }
  EQUAL(expected, 0);
}

TEST(a_long_write_does_not_hold_up_incoming_messages) {
  constexpr size_t length = 1024 * mebibyte;
  Client busy, other({.nic = 1});
  char *memory = pages(length), *into = pages(2 * page);
  OK(sim_cxi_set_rate(getpid(), 0, mebibyte));
  OK(busy.write(memset(pages(length), 1, page), length, other.expose(memory, length)));
  CHECK(eventually([&] { return memory[0]; }));
  OK(busy.receive(into, 2 * page));
  OK(other.send(pages(2 * page), 2 * page, busy.name()));
  EQUAL(busy.next().op_context, into);
}

TEST(endpoints_close_under_load_from_several_threads) {
  char *memory = pages(mebibyte), *source = patterned(mebibyte);
  Peer peer = spawn_peer(memory, mebibyte);
  auto churn = [&](unsigned nic) {
    for (size_t round = 0; round < 40; round++) {
      Client client({.nic = nic});
      OK(client.receive(pages(2 * page), 2 * page));
      OK(client.send(source, 2 * page, client.name()));
      for (int post = 0; post < 8; post++) OK(client.write(source, mebibyte / 2, peer.target, 0, post % 2 ? FI_DELIVERY_COMPLETE : 0));
      for (size_t taken = 0; taken < round % 8; taken++) OK(client.next().err);
      for (fid *object : {&client.endpoint->fid, &client.cq->fid, &client.av->fid, &client.domain->fid}) OK(fi_close(object));
    }
  };
  { std::jthread first(churn, 1), second(churn, 2), third(churn, 2); }
  OK(memcmp(memory, source, mebibyte / 2 - page));
  EQUAL(counters(getpid(), SIM_CXI_ALL).list_entries, 0);
}

TEST(every_operation_ends_when_the_peer_dies_midway) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  char *memory = pages(mebibyte), *source = patterned(mebibyte);
  Client client;
  for (int round = 0; round < 10; round++) {
    Peer peer = spawn_peer(memory, mebibyte, {.nic = 1});
    OK(client.send(source, mebibyte, peer.target.name));
    for (int post = 0; post < 32; post++) OK(client.write(source, mebibyte, peer.target));
    kill_child(peer.pid);
    int failures = 0;
    for (int post = 0; post <= 32; post++) failures += client.next().err != 0;
    CHECK(failures > 0);
  }
}

TEST(vmm_memory_is_refused_with_dmabuf_on) {
  Client client;
  fid_mr *mr;
  EQUAL(client.try_register(vmm_memory(2 * mebibyte), 2 * mebibyte, any_access, &mr), -FI_EIO);
}

TEST(vmm_memory_moves) {
  setenv("FI_HMEM_ROCR_USE_DMABUF", "0", 1);
  Client client;
  char *memory = vmm_memory(2 * mebibyte), *source = patterned(page), *result = pages(page);
  OK(client.written(source, page, client.expose(memory, 2 * mebibyte), page));
  gpu_copy(result, memory + page, page);
  OK(memcmp(result, source, page));
}

TEST(vmm_memory_can_be_refused) {
  setenv("SIM_CXI_REFUSE_VMM", "1", 1);
  setenv("FI_HMEM_ROCR_USE_DMABUF", "0", 1);
  Client client;
  fid_mr *mr;
  EQUAL(client.try_register(vmm_memory(2 * mebibyte), 2 * mebibyte, any_access, &mr), -FI_EIO);
  OK(client.try_register(gpu_memory(page), page, any_access, &mr));
}

TEST(a_link_goes_down_and_comes_back) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  char *memory = pages(page), *source = patterned(page);
  Peer cut = spawn_peer(memory, page, {.nic = 1}), spared = spawn_peer(pages(page), page, {.nic = 1});
  Client client;
  for (auto [pid, nic] : {std::pair(cut.pid, 1), std::pair(getpid(), 0)}) {
    OK(sim_cxi_set_link(pid, nic, 0));
    OK(client.write(source, page, cut.target));
    CHECK(is_link_error(client.next()));
    OK(client.write(source, page, spared.target));
    fi_cq_err_entry entry = client.next();
    CHECK(pid == cut.pid ? !entry.err : is_link_error(entry));
    OK(sim_cxi_set_link(pid, nic, 1));
  }
  EQUAL(memory[0], 0);
  OK(client.written(source, page, cut.target));
}

TEST(operations_fail_on_demand) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  Client client;
  char *memory = pages(page), *source = patterned(page);
  Target target = client.expose(memory, page);
  OK(sim_cxi_fail_rma(getpid(), SIM_CXI_ALL, 1));
  EQUAL(client.written(source, page, target), FI_EIO);
  EQUAL(memory[0], 0);
  OK(sim_cxi_lose_acks(getpid(), 0, 1));
  EQUAL(client.written(source, page, target), FI_EHOSTUNREACH);
  EQUAL(memory[0], 1);
  OK(sim_cxi_set_eagain(getpid(), 0, 1));
  for (int post = 0; post < 100; post++, client.poll())
    EQUAL(fi_send(client.endpoint, nullptr, 0, nullptr, client.address(target.name), nullptr), -FI_EAGAIN);
  OK(sim_cxi_set_eagain(getpid(), 0, 0));
  OK(client.written(source, page, target));
}

TEST(a_dead_link_gives_both_codes) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  Client client;
  Target target = client.expose(pages(page), page);
  OK(sim_cxi_set_link(getpid(), 0, 0));
  std::set<int> codes;
  for (int post = 0; post < 64; post++) {
    OK(client.read(pages(page), page, target));
    fi_cq_err_entry entry = client.next();
    CHECK(is_link_error(entry));
    codes.insert(entry.prov_errno);
  }
  EQUAL(codes.size(), 2);
}

TEST(transmits_end_with_a_chosen_code) {
  constexpr int cancelled = 54;
  for (int delivered : {0, 1}) {
    Client client({.rnr = true}), peer({.rnr = true});
    char *memory = pages(page), *into = pages(page), *source = patterned(page);
    Target target = peer.expose(memory, page);
    OK(peer.receive(into, page));
    OK(sim_cxi_fail_transmits(getpid(), SIM_CXI_ALL, 2, cancelled, delivered));
    OK(client.write(source, page, target));
    OK(client.send(source, page, target.name));
    for (int post = 0; post < 2; post++) {
      fi_cq_err_entry entry = client.next();
      EQUAL(entry.err, FI_EIO);
      EQUAL(entry.prov_errno, cancelled);
    }
    EQUAL(memory[0], delivered);
    EQUAL(into[0], delivered);
    OK(client.written(source, page, target));
  }
}

TEST(controls_refuse_bad_arguments) {
  EQUAL(sim_cxi_fail_transmits(SIM_CXI_ALL, 0, 1, 1, 0), -EINVAL);
  EQUAL(sim_cxi_set_link(SIM_CXI_ALL, 5, 0), -EINVAL);
  EQUAL(sim_cxi_read_counters(SIM_CXI_ALL, 0, nullptr), -EINVAL);
  EQUAL(sim_cxi_set_link(getppid(), 0, 0), -ESRCH);
}

TEST(a_broken_rule_is_counted) {
  uint64_t before = counters(SIM_CXI_ALL, 2).rules_broken;
  if (!fork()) fi_send(Client({.nic = 2}).endpoint, nullptr, 0, nullptr, 7, nullptr), _exit(0);
  CHECK(eventually([&] { return counters(SIM_CXI_ALL, 2).rules_broken == before + 1; }));
}

TEST(a_rate_limit_holds_bytes_back) {
  setenv("SIM_CXI_RATE", "10", 1);
  Client client;
  Target target = client.expose(pages(mebibyte), mebibyte);
  double start = seconds();
  OK(client.written(pages(mebibyte), mebibyte, target));
  CHECK(seconds() - start >= mebibyte / 10.1e6);
}

TEST(release_1_22_offers_no_newer_api) {
  setenv("SIM_CXI_RELEASE", "1.22", 1);
  fi_info *info;
  OK(fi_getinfo(FI_VERSION(1, 21), nullptr, nullptr, 0, new_hints(), &info));
  EQUAL(fi_getinfo(FI_VERSION(2, 0), nullptr, nullptr, 0, new_hints(), &info), -FI_ENODATA);
}

TEST(a_nic_runs_out_of_endpoints) {
  setenv("SIM_CXI_ENDPOINTS", "1", 1);
  Client first({.nic = 3}), second({.nic = 3, .enable = false});
  EQUAL(fi_enable(second.endpoint), -FI_ENOSPC);
  OK(fi_close(&first.endpoint->fid));
  OK(fi_enable(second.endpoint));
}

using Order = std::array<size_t, 32>;

Order completion_order(const char *seed) {
  Order &order = shared<Order>();
  kill_child(spawn([&] {
    setenv("SIM_CXI_SEED", seed, 1);
    Client client;
    char *source = pages(page);
    Target target = client.expose(pages(page), page);
    for (size_t index = 0; index < order.size(); index++)
      OK(client.write(source + index, 1, target, 0, index + 1 < order.size() ? FI_MORE : 0));
    for (size_t &place : order) place = static_cast<char *>(client.next().op_context) - source;
  }));
  return order;
}

TEST(the_seed_decides_the_order) {
  CHECK(completion_order("7") == completion_order("7"));
  CHECK(completion_order("7") != completion_order("8"));
}

} // namespace
