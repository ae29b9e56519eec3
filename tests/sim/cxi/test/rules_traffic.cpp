// Rules 9 to 18: order, lifetimes, queues, errors, teardown, threads and waiting.
#include "../../rocm/hip/api.h"
#include "client.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <vector>

namespace {

struct Pair {
  Client near, far;
  char *source = patterned(mebibyte), *memory = pages(mebibyte);
  Target target = far.expose(memory, mebibyte);

  explicit Pair(const Options &options = {}) : near(options), far({.nic = 1}) {}
  bool arrived(size_t length) { return !memcmp(source, memory, length); }
  // Posts a write that cannot start, and later lets it.
  void post_held(const void *buffer, size_t length, void *descriptor = nullptr) {
    OK(near.write(buffer, length, target, 0, FI_MORE | FI_DELIVERY_COMPLETE, descriptor));
  }
  void ring() { OK(near.write(source, 0, target)); }
};

bool writes_complete_in_order(uint64_t order) {
  Pair pair({.order = order});
  std::vector<void *> contexts;
  for (size_t index = 0; index < 64; index++) OK(pair.near.write(pair.source + index, 1, pair.target, 0, index < 63 ? FI_MORE : 0));
  for (size_t index = 0; index < 64; index++) contexts.push_back(pair.near.next().op_context);
  return std::ranges::is_sorted(contexts);
}

TEST(rule_09_writes_complete_in_order_only_if_asked) {
  CHECK(!writes_complete_in_order(0));
  CHECK(writes_complete_in_order(FI_ORDER_RMA_WAW));
}

TEST(rule_09_a_send_overtakes_a_write) {
  Pair pair;
  OK(sim_cxi_set_rate(getpid(), 0, 1024));
  OK(pair.far.receive(pages(page), page));
  pair.post_held(pair.source, mebibyte);
  OK(pair.near.send(nullptr, 0, pair.target.name));
  OK(pair.far.next().err);
  CHECK(!pair.arrived(mebibyte));
}

// Whether the target, told after the write's completion, ever finds the data missing.
bool notice_outruns_data(uint64_t flags) {
  Pair pair;
  char notice;
  bool outran = false;
  for (int round = 0; round < 50; round++) {
    memset(pair.memory, 0, 2 * page);
    OK(pair.far.receive(&notice, 1));
    OK(pair.near.write(pair.source, 2 * page, pair.target, 0, flags));
    OK(pair.near.next().err);
    OK(pair.near.send(nullptr, 0, pair.target.name));
    OK(pair.far.next().err);
    outran |= !pair.arrived(2 * page);
    OK(pair.near.next().err);
    CHECK(eventually([&] { return pair.arrived(2 * page); }));
  }
  return outran;
}

TEST(rule_09_only_delivery_complete_means_landed) {
  CHECK(notice_outruns_data(FI_TRANSMIT_COMPLETE));
  CHECK(!notice_outruns_data(FI_DELIVERY_COMPLETE));
}

TEST(rule_10_buffers_are_touched_after_the_post) {
  Pair pair;
  pair.post_held(pair.source, page);
  pair.source[0] = 'x';
  pair.ring();
  CHECK(!pair.near.next().err && !pair.near.next().err);
  EQUAL(pair.memory[0], 'x');

  char *into = pages(mebibyte);
  pair.memory[mebibyte - 1] = 'y';
  OK(sim_cxi_set_rate(getpid(), 0, 10 * 1024));
  OK(pair.near.read(into, mebibyte, pair.target));
  EQUAL(into[mebibyte - 1], 0);
  OK(sim_cxi_set_rate(getpid(), 0, 0));
  OK(pair.near.next().err);
  EQUAL(into[mebibyte - 1], 'y');
}

CAUGHT(10, rule_10_a_source_freed_early) {
  Pair pair;
  char *buffer = pages(page);
  pair.post_held(buffer, page);
  OK(munmap(buffer, page));
  pair.ring();
  pair.near.next(), pair.near.next();
}

CAUGHT(10, rule_10_a_gpu_read_buffer_freed_early) {
  Pair pair;
  char *buffer = gpu_memory(page);
  OK(pair.near.read(buffer, page, pair.target));
  OK(hipFree(buffer));
  pair.near.next();
}

CAUGHT(10, rule_10_a_receive_buffer_freed_early) {
  Pair pair;
  char *buffer = gpu_memory(page);
  OK(pair.far.receive(buffer, page));
  OK(hipFree(buffer));
  OK(pair.near.send(pair.source, 8, pair.target.name));
  pair.far.next();
}

CAUGHT(10, rule_10_a_send_buffer_freed_early) {
  Pair pair;
  iovec local{gpu_memory(page), page};
  fi_msg message{&local, nullptr, 1, pair.near.address(pair.target.name), nullptr, 0};
  OK(pair.near.retry([&] { return fi_sendmsg(pair.near.endpoint, &message, FI_MORE); }));
  OK(hipFree(local.iov_base));
  pair.ring();
  pair.near.next(), pair.near.next();
}

CAUGHT(10, rule_10_an_mr_closed_early) {
  Pair pair;
  fid_mr *mr = pair.near.enabled_mr(pair.source, page);
  OK(pair.near.write(pair.source, page, pair.target, 0, 0, fi_mr_desc(mr)));
  fi_close(&mr->fid);
}

TEST(rule_11_more_waits_for_an_accepted_post_without_it) {
  Pair pair;
  pair.post_held(pair.source, page);
  EQUAL(pair.near.write(pair.source, 1ull << 32, pair.target), -FI_EMSGSIZE);
  CHECK(pair.near.stays_quiet());
  EQUAL(pair.memory[0], 0);
  pair.ring();
  CHECK(!pair.near.next().err && !pair.near.next().err);
  CHECK(pair.arrived(page));
}

CAUGHT(11, rule_11_a_run_that_uses_every_credit) {
  Pair pair({.tx_size = 16});
  for (int post = 0; post <= 16; post++) pair.post_held(pair.source, page);
}

ssize_t write_once(Pair &pair) {
  return fi_write(pair.near.endpoint, pair.source, 8, nullptr, pair.near.address(pair.target.name), 0, pair.target.key, nullptr);
}

TEST(rule_12_credits_return_only_through_the_cq) {
  Pair pair({.tx_size = 16});
  size_t accepted = 0;
  while (accepted <= 16 && write_once(pair) == 0) accepted++;
  CHECK(accepted <= 16);
  // Neither side has polled, and yet the writes are done.
  CHECK(eventually([&] { return counters(getpid(), 1).rma_ops_in == accepted; }));
  EQUAL(write_once(pair), -FI_EAGAIN);
  while (accepted--) OK(pair.near.next().err);
  OK(pair.near.written(pair.source, 8, pair.target));
}

TEST(rule_12_posts_are_refused_at_random) {
  Pair pair;
  for (int post = 0; write_once(pair) == 0; post++) {
    CHECK(post < 5000);
    OK(pair.near.next().err);
  }
  for (int post = 0; post < 100; post++) EQUAL(write_once(pair), -FI_EAGAIN);
  OK(pair.near.written(pair.source, 8, pair.target));
}

TEST(rule_13_an_error_blocks_the_cq_until_read) {
  Pair pair;
  fi_cq_err_entry entry{};
  OK(pair.near.write(pair.source, page, pair.target, mebibyte));
  CHECK(eventually([&] { return fi_cq_read(pair.near.cq, &entry, 1) == -FI_EAVAIL; }));
  CHECK(eventually([&] { return fi_cq_read(pair.near.cq, &entry, 1) == -FI_EAVAIL && write_once(pair) == 0; }));
  CHECK(eventually([&] { return counters(getpid(), 0).rma_ops_out == 1; }));
  EQUAL(fi_cq_read(pair.near.cq, &entry, 1), -FI_EAVAIL);
  EQUAL(fi_cq_readerr(pair.near.cq, &entry, 0), 1);
  EQUAL(entry.err, FI_EIO);
  EQUAL(entry.op_context, pair.source);
  OK(pair.near.next().err);
}

TEST(rule_13_a_dead_peer_gives_each_code_late_and_spares_others) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "200", 1);
  Peer peer = spawn_peer(pages(page), page, {.nic = 2});
  Pair pair;
  OK(pair.near.written(pair.source, page, peer.target));
  kill_child(peer.pid);
  CHECK(pair.near.stays_quiet());
  double start = seconds();
  for (int post = 0; post < 64; post++) OK(pair.near.write(pair.source + 1, page, peer.target));
  OK(pair.near.write(pair.source, page, pair.target));
  std::set<int> codes;
  for (int post = 0; post <= 64; post++) {
    fi_cq_err_entry entry = pair.near.next();
    EQUAL(entry.err == 0, entry.op_context == pair.source);
    CHECK(!entry.err || seconds() - start >= 0.2);
    codes.insert(entry.err);
  }
  CHECK(codes == std::set<int>({0, FI_EHOSTUNREACH, FI_ENOTCONN, FI_EIO}));
}

bool sends_arrive_in_order(uint64_t order) {
  Pair pair({.order = order});
  for (size_t index = 0; index < 64; index++) {
    iovec local{pair.source + index, 1};
    fi_msg message{&local, nullptr, 1, pair.near.address(pair.target.name), nullptr, 0};
    OK(pair.far.receive(pair.memory + index, 1));
    OK(pair.near.retry([&] { return fi_sendmsg(pair.near.endpoint, &message, index < 63 ? FI_MORE : 0); }));
  }
  for (size_t index = 0; index < 64; index++) OK(pair.far.next().err);
  return pair.arrived(64);
}

TEST(rule_14_sends_arrive_in_order_only_if_asked) {
  CHECK(!sends_arrive_in_order(0));
  CHECK(sends_arrive_in_order(FI_ORDER_SAS));
}

TEST(rule_14_a_large_send_waits_for_its_match) {
  Pair pair;
  OK(pair.near.send(pair.source, mebibyte, pair.target.name));
  CHECK(pair.near.stays_quiet());
  OK(pair.far.receive(pair.memory, mebibyte));
  OK(pair.near.next().err);
  EQUAL(pair.far.next().len, mebibyte);
  CHECK(pair.arrived(mebibyte));
}

TEST(rule_14_a_short_buffer_truncates) {
  Pair pair;
  OK(pair.far.receive(pair.memory, 100));
  OK(pair.near.send(pair.source, 300, pair.target.name));
  fi_cq_err_entry entry = pair.far.next();
  EQUAL(entry.err, FI_ETRUNC);
  EQUAL(entry.olen, 200);
  CHECK(pair.arrived(100) && !pair.memory[100]);
}

TEST(rule_14_a_multi_receive_buffer_fills_and_is_released) {
  Pair pair({.order = FI_ORDER_SAS});
  OK(pair.far.receive(pair.memory, 350, FI_MULTI_RECV));
  for (size_t index = 0; index < 3; index++) OK(pair.near.send(pair.source + 100 * index, 100, pair.target.name));
  for (size_t index = 0; index < 3; index++) EQUAL(bool(pair.far.next().flags & FI_MULTI_RECV), index == 2);
  CHECK(pair.arrived(300));
}

TEST(rule_14_receives_and_mrs_share_the_list_entries) {
  setenv("SIM_CXI_LIST_ENTRIES", "16", 1);
  Client client({.nic = 3});
  char *memory = pages(page);
  while (counters(getpid(), 3).list_entries < 16) OK(client.receive(memory, page));
  fid_mr *mr;
  OK(client.try_register(memory, page, any_access, &mr));
  OK(fi_mr_bind(mr, &client.endpoint->fid, 0));
  EQUAL(fi_mr_enable(mr), -FI_ENOSPC);
  OK(fi_cancel(&client.endpoint->fid, memory));
  EQUAL(fi_mr_enable(mr), -FI_ENOSPC);
}

TEST(rule_14_an_endpoint_that_ran_out_of_list_entries_takes_no_more_mrs) {
  setenv("SIM_CXI_LIST_ENTRIES", "16", 1);
  Client stuck({.nic = 3}), other({.nic = 3});
  char *memory = pages(page);
  std::vector<fid_mr *> mrs;
  while (counters(getpid(), 3).list_entries < 16) mrs.push_back(stuck.enabled_mr(memory, page));
  EQUAL(sim_cxi_own_figure("longest_match_list"), 8);
  fid_mr *mr;
  OK(stuck.try_register(memory, page, any_access, &mr));
  OK(fi_mr_bind(mr, &stuck.endpoint->fid, 0));
  EQUAL(fi_mr_enable(mr), -FI_ENOSPC);
  for (fid_mr *old : mrs) OK(fi_close(&old->fid));
  EQUAL(fi_mr_enable(mr), -FI_ENOSPC);
  other.enabled_mr(memory, page);
  EQUAL(sim_cxi_own_figure("longest_match_list"), 1);
}

CAUGHT(14, rule_14_more_receives_than_list_entries) {
  setenv("SIM_CXI_LIST_ENTRIES", "16", 1);
  Client client({.nic = 3});
  for (int post = 0; post < 16; post++) client.receive(pages(page), page);
}

TEST(rule_15_only_receives_are_cancelled) {
  Pair pair;
  pair.post_held(pair.source, page);
  EQUAL(fi_cancel(&pair.near.endpoint->fid, pair.source), -FI_ENOENT);
  OK(pair.near.receive(pair.memory, page));
  OK(fi_cancel(&pair.near.endpoint->fid, pair.memory));
  EQUAL(pair.near.next().err, FI_ECANCELED);
}

TEST(rule_15_closing_has_an_order_and_drops_completions) {
  Pair pair;
  Client &client = pair.near;
  fid_mr *mr = client.enabled_mr(pair.source, page);
  OK(client.write(pair.source, page, pair.target));
  CHECK(eventually([&] { return pair.arrived(page); }));
  for (fid *busy : {&client.endpoint->fid, &client.cq->fid, &client.av->fid, &client.domain->fid, &client.fabric->fid})
    EQUAL(fi_close(busy), -FI_EBUSY);
  OK(fi_close(&mr->fid));
  OK(fi_close(&client.endpoint->fid));
  CHECK(client.stays_quiet());
  for (fid *idle : {&client.cq->fid, &client.av->fid, &client.domain->fid, &client.fabric->fid}) OK(fi_close(idle));
  sim_cxi_counters left = counters(getpid(), 0);
  EQUAL(left.live_mrs + left.endpoints + left.list_entries, 0);
}

TEST(rule_16_entries_are_counted_and_indexes_reused) {
  Client client, first, second;
  fi_addr_t address = client.address(first.name());
  EQUAL(client.address(first.name()), address);
  OK(fi_av_remove(client.av, &address, 1, 0));
  CHECK(client.address(client.name()) != address);
  OK(fi_av_remove(client.av, &address, 1, 0));
  EQUAL(client.address(second.name()), address);
}

CAUGHT(16, rule_16_a_removed_address) {
  Client client;
  fi_addr_t address = client.address(client.name());
  OK(fi_av_remove(client.av, &address, 1, 0));
  fi_send(client.endpoint, nullptr, 0, nullptr, address, nullptr);
}

TEST(rule_16_old_names_and_keys_reach_a_restarted_peer) {
  Client writer({.client_keys = true});
  Peer old = spawn_peer(pages(page), page, {.nic = 2, .client_keys = true});
  kill_child(old.pid);
  char *memory = pages(page);
  spawn_peer(memory, page, {.nic = 2, .client_keys = true});
  OK(writer.written(patterned(page), page, old.target));
  EQUAL(memory[0], 1);
}

void register_while_polling(fi_threading threading, double duration) {
  Client client({.threading = threading});
  char *memory = pages(page);
  double end = seconds() + duration;
  std::jthread poller([&] {
    while (seconds() < end) client.poll();
  });
  while (seconds() < end) OK(fi_close(&client.enabled_mr(memory, page)->fid));
}

TEST(rule_17_closing_an_mr_blocks_its_endpoint_and_no_other) {
  setenv("SIM_CXI_MR_CLOSE_US", "1000000", 1);
  Client client({.threading = FI_THREAD_SAFE}), other;
  fid_mr *mr = client.enabled_mr(pages(page), page);
  Target target = other.expose(pages(page), page);
  double start = seconds();
  std::jthread closer([&] { OK(fi_close(&mr->fid)); });
  CHECK(eventually([] { return counters(getpid(), 0).list_entries == 9; }));
  OK(other.written(pages(page), page, target));
  EQUAL(counters(getpid(), 0).live_mrs, 2);
  client.poll();
  CHECK(seconds() - start >= 1);
}

TEST(rule_17_thread_safe_allows_overlap) { register_while_polling(FI_THREAD_SAFE, 0.1); }
CAUGHT(17, rule_17_overlap_under_thread_completion) { register_while_polling(FI_THREAD_COMPLETION, 30); }
CAUGHT(17, rule_17_overlap_under_thread_domain) { register_while_polling(FI_THREAD_DOMAIN, 30); }

TEST(rule_18_the_fd_fires_only_after_trywait) {
  Pair pair;
  OK(pair.near.write(pair.source, page, pair.target));
  CHECK(eventually([] { return counters(getpid(), 0).rma_ops_out == 1; }));
  CHECK(!pair.near.fires(10));
  EQUAL(pair.near.try_wait(), -FI_EAGAIN);
  OK(pair.near.next().err);

  OK(pair.near.receive(pair.memory, page));
  CHECK(eventually([&] { return pair.near.try_wait() == 0 && !pair.near.fires(0); }));
  OK(pair.far.send(pair.source, 8, pair.near.name()));
  CHECK(pair.near.fires(30'000));
  EQUAL(fi_cq_signal(pair.near.cq), -FI_ENOSYS);
}

TEST(rule_18_the_fd_may_fire_for_nothing) {
  Client client;
  CHECK(eventually([&] { return client.try_wait() == 0 && client.fires(0); }));
  CHECK(!client.poll());
}

} // namespace
