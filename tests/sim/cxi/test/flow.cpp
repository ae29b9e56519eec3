// The default protocol's finite queues, and rule 20: flow control and the ways in which it fails.
#include "client.hpp"

#include <cstdlib>
#include <unistd.h>

namespace {

constexpr size_t queue_slots = 1088;
constexpr Options in_order{.order = FI_ORDER_SAS};

// Injects never wait for a match.
ssize_t try_inject(Client &sender, uint64_t to, uint64_t number) {
  iovec local{&number, sizeof number};
  fi_msg message{&local, nullptr, 1, sender.address(to), nullptr, 0};
  return fi_sendmsg(sender.endpoint, &message, FI_INJECT | FI_COMPLETION);
}

void inject(Client &sender, uint64_t to, uint64_t number) {
  OK(sender.retry([&] { return try_inject(sender, to, number); }));
}

void fill_queue(Client &sender, uint64_t to, size_t messages = queue_slots) {
  for (uint64_t number = 0; number < messages; number++) {
    inject(sender, to, number);
    OK(sender.next().err);
  }
}

// The sender has not read its CQ since, so it has told nobody.
void lose_one(Client &sender, uint64_t to, uint64_t number = 0) {
  int64_t before = sim_cxi_own_figure("dropped_sends");
  inject(sender, to, number);
  CHECK(eventually([&] { return sim_cxi_own_figure("dropped_sends") == before + 1; }));
}

bool is_blocked(Client &sender, uint64_t to) {
  for (int round = 0; round < 50; round++, sleep_ms(1))
    if (sender.poll() || try_inject(sender, to, 0) != -FI_EAGAIN) return false;
  return true;
}

void poll_for_a_while(Client &client) {
  for (int round = 0; round < 2000; round++, sleep_ms(1)) client.poll();
}

void expect_all_in_order(Client &sender, Client &receiver, size_t messages) {
  for (uint64_t number = 0, got; number < messages; number++) {
    OK(receiver.receive(&got, sizeof got));
    CHECK(eventually([&] { return sender.poll(), receiver.poll(); }));
    OK(receiver.next().err);
    EQUAL(got, number);
  }
}

TEST(rule_20_a_full_event_queue_blocks_the_address_until_both_ends_recover) {
  Client sender(in_order), receiver, other;
  fill_queue(sender, receiver.name());
  lose_one(sender, receiver.name(), queue_slots);
  CHECK(is_blocked(sender, receiver.name()));
  fill_queue(sender, other.name(), 1);
  OK(sender.written(pages(page), page, receiver.expose(pages(page), page)));
  expect_all_in_order(sender, receiver, queue_slots + 1);
  OK(sender.next().err);
  fill_queue(sender, receiver.name(), 1);
}

TEST(rule_20_a_suspended_process_accepts_a_whole_event_queue) {
  Peer peer = spawn_peer(pages(page), page, {.cq_size = 4736});
  suspend(peer.pid);
  Client sender;
  fill_queue(sender, peer.target.name, 4736);
  lose_one(sender, peer.target.name);
}

TEST(rule_20_unexpected_messages_need_list_entries) {
  setenv("SIM_CXI_LIST_ENTRIES", "20", 1);
  Client sender(in_order), receiver({.nic = 3});
  fill_queue(sender, receiver.name(), 16);
  lose_one(sender, receiver.name(), 16);
  expect_all_in_order(sender, receiver, 17);
}

TEST(rule_20_unexpected_messages_need_room_in_the_overflow_buffers) {
  setenv("FI_CXI_OFLOW_BUF_SIZE", "80", 1);
  Client sender(in_order), receiver;
  EQUAL(sim_cxi_own_figure("overflow_bytes"), 2 * 240);
  fill_queue(sender, receiver.name(), 30);
  lose_one(sender, receiver.name(), 30);
  CHECK(eventually([&] { return receiver.poll(), sim_cxi_own_figure("overflow_bytes") == 3 * 240; }));
  expect_all_in_order(sender, receiver, 31);
}

CAUGHT(20, rule_20_a_sender_that_closes_before_it_is_told_to_resume) {
  Client sender, receiver;
  fill_queue(sender, receiver.name());
  lose_one(sender, receiver.name());
  OK(fi_close(&sender.endpoint->fid));
  poll_for_a_while(receiver);
}

// The receiver's portal is left disabled, waiting to hear from the dead sender.
void lose_a_sender(uint64_t receiver) {
  kill_child(spawn([&] {
    auto *sender = new Client({.nic = 1});
    fill_queue(*sender, receiver);
    lose_one(*sender, receiver);
  }));
}

TEST(rule_20_a_sender_that_dies_untold_leaves_the_receiver_deaf) {
  Client receiver, later;
  lose_a_sender(receiver.name());
  uint64_t got;
  for (size_t message = 0; message < queue_slots; message++) {
    OK(receiver.receive(&got, sizeof got));
    OK(receiver.next().err);
  }
  OK(receiver.receive(&got, sizeof got));
  lose_one(later, receiver.name());
  for (int round = 0; round < 3; round++) CHECK(is_blocked(later, receiver.name()) && receiver.stays_quiet());
}

CAUGHT(20, rule_20_closing_during_flow_control) {
  Client receiver;
  lose_a_sender(receiver.name());
  receiver.poll();
  fi_close(&receiver.endpoint->fid);
}

TEST(rule_20_a_restarted_receiver_stays_blocked) {
  Peer peer = spawn_peer(pages(page), page, {.nic = 1});
  Client sender;
  fill_queue(sender, peer.target.name);
  lose_one(sender, peer.target.name);
  CHECK(is_blocked(sender, peer.target.name));
  kill_child(peer.pid);
  Client restarted({.nic = 1});
  EQUAL(restarted.name(), peer.target.name);
  for (int round = 0; round < 3; round++) CHECK(restarted.stays_quiet() && is_blocked(sender, peer.target.name));
}

CAUGHT(20, rule_20_a_receiver_that_dies_before_it_is_told) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  Peer peer = spawn_peer(pages(page), page, {.nic = 1});
  Client sender;
  fill_queue(sender, peer.target.name);
  lose_one(sender, peer.target.name);
  kill_child(peer.pid);
  poll_for_a_while(sender);
}

CAUGHT(20, rule_20_an_endpoint_that_inherits_a_blocked_senders_name) {
  Client sender({.nic = 1}), receiver;
  fill_queue(sender, receiver.name());
  lose_one(sender, receiver.name());
  OK(fi_close(&sender.endpoint->fid));
  Client heir({.nic = 1});
  CHECK(receiver.stays_quiet());
  poll_for_a_while(heir);
}

TEST(overflow_buffers_are_pinned_and_locked_only_in_the_default_protocol) {
  Client without_buffers({.rnr = true}), without_receives({.caps = FI_RMA | FI_HMEM});
  EQUAL(sim_cxi_own_figure("overflow_bytes"), 0);
  Client on_host({.caps = FI_MSG});
  EQUAL(sim_cxi_own_figure("gpu_locked_buffers"), 0);
  Client with_hmem;
  EQUAL(sim_cxi_own_figure("overflow_bytes"), 72 * mebibyte);
  EQUAL(sim_cxi_own_figure("gpu_locked_buffers"), 3);
}

} // namespace
