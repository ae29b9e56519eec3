// FI_PROTO_CXI_RNR, and tagged messages.
#include "client.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <set>
#include <unistd.h>
#include <vector>

namespace {

constexpr int entry_not_found = 18, portal_not_found = 26;
constexpr uint64_t all_messages = FI_MSG | FI_TAGGED | FI_RMA | FI_HMEM;
constexpr Options rnr{.caps = all_messages, .rnr = true}, trusting_rnr{.caps = all_messages, .hybrid = true, .rnr = true};

// The NIC's code for one whole send, or 0.
int sent(Client &client, const void *buffer, size_t length, uint64_t to, uint64_t tag = 0) {
  OK(client.send_tagged(buffer, length, to, tag));
  fi_cq_err_entry entry = client.next();
  EQUAL(entry.flags, FI_TAGGED | FI_SEND);
  EQUAL(entry.err, entry.prov_errno ? FI_EIO : 0);
  return entry.prov_errno;
}

TEST(rnr_is_chosen_by_name_and_has_no_order_or_inject) {
  fi_info *hints = new_hints(rnr), *info;
  OK(get_info(hints, &info));
  EQUAL(info->ep_attr->protocol, FI_PROTO_CXI_RNR);
  EQUAL(info->tx_attr->inject_size, 0);
  EQUAL(info->rx_attr->msg_order & FI_ORDER_SAS, 0);
  hints->tx_attr->inject_size = 1;
  EQUAL(get_info(hints, &info), -FI_ENODATA);
  EQUAL(get_info(new_hints({.order = FI_ORDER_SAS, .rnr = true}), &info), -FI_ENODATA);
  OK(get_info(new_hints(), &info));
  for (; info; info = info->next) EQUAL(info->ep_attr->protocol, FI_PROTO_CXI);
  EQUAL(Client().set_retry_time(0), -FI_EINVAL);
}

CAUGHT(6, rnr_an_injected_send) {
  Client client(rnr);
  client.send_tagged(pages(page), 8, client.name(), 0, nullptr, FI_INJECT);
}

TEST(rnr_sends_pass_each_other) {
  Client sender(rnr), receiver(rnr);
  char *source = patterned(page), *into = pages(page);
  for (size_t index = 0; index < 64; index++) OK(receiver.receive_tagged(into + index, 1, 0));
  for (size_t index = 0; index < 64; index++) OK(sender.send_tagged(source + index, 1, receiver.name(), 0));
  for (size_t index = 0; index < 64; index++) OK(receiver.next().err);
  CHECK(!std::is_sorted(into, into + 64));
  CHECK(std::is_permutation(into, into + 64, source));
}

TEST(rnr_a_suspended_process_accepts_as_many_as_it_has_posted) {
  constexpr size_t large = mebibyte / 2;
  char *source = patterned(large), *into = pages(8 * large);
  uint64_t &name = shared<uint64_t>();
  pid_t pid = spawn([&] {
    auto *receiver = new Client(rnr);
    for (size_t index = 0; index < 100; index++) OK(receiver->receive_tagged(into + index * page, page, 0));
    for (size_t index = 1; index < 8; index++) OK(receiver->receive_tagged(into + index * large, large, 1));
    name = receiver->name();
  });
  suspend(pid);
  Client sender(rnr);
  OK(sender.set_retry_time(0));
  for (size_t index = 0; index < 110; index++) EQUAL(sent(sender, source, page, name, 0), index < 100 ? 0 : entry_not_found);
  for (size_t index = 0; index < 10; index++) EQUAL(sent(sender, source, large, name, 1), index < 7 ? 0 : entry_not_found);
  EQUAL(sim_cxi_own_figure("refused_sends"), 13);
  OK(memcmp(into + 99 * page, source, page));
  OK(memcmp(into + 7 * large, source, large));
}

TEST(rnr_a_refused_send_is_retried_only_while_polled) {
  Client sender(rnr), receiver(rnr);
  char *into = pages(page);
  OK(sender.set_retry_time(60'000'000));
  OK(sender.send_tagged(patterned(page), page, receiver.name(), 0));
  CHECK(eventually([&] { return !sender.poll() && sim_cxi_own_figure("refused_sends") >= 3; }));
  sleep_ms(50);
  // A try may be with the NIC, and then its refusal is an event.
  CHECK(eventually([&] { return sender.try_wait() == -FI_EAGAIN; }));
  OK(receiver.receive_tagged(into, page, 0));
  CHECK(receiver.stays_quiet());
  OK(sender.next().err);
  EQUAL(receiver.next().len, page);
  OK(sender.try_wait());
}

TEST(rnr_retries_end_after_the_retry_time) {
  setenv("FI_CXI_RNR_MAX_TIMEOUT_US", "100000", 1);
  Client sender(rnr), receiver(rnr);
  double start = seconds();
  EQUAL(sent(sender, pages(page), 8, receiver.name()), entry_not_found);
  CHECK(seconds() - start > 0.099);
}

TEST(rnr_refusals_fill_the_receivers_event_queue) {
  Client sender(rnr), receiver({.caps = all_messages, .cq_size = 1280, .rnr = true});
  char *source = pages(page);
  OK(sender.set_retry_time(0));
  for (int receive = 0; receive < 2; receive++) OK(receiver.receive_tagged(pages(page), page, 1));
  for (int send = 1; send < 1280; send++) EQUAL(sent(sender, source, 8, receiver.name(), 0), entry_not_found);
  OK(sent(sender, source, 8, receiver.name(), 1));
  EQUAL(sent(sender, source, 8, receiver.name(), 1), entry_not_found);
  OK(receiver.next().err);
  OK(sent(sender, source, 8, receiver.name(), 1));
}

TEST(rnr_reports_messages_in_the_order_of_their_completions) {
  constexpr uint64_t messages = 2000, window = 16;
  Client receiver(rnr);
  auto *into = reinterpret_cast<uint64_t *>(pages(page));
  for (uint64_t tag = 0; tag < window; tag++) OK(receiver.receive_tagged(into + tag, 8, tag));
  uint64_t name = receiver.name();
  start([&] {
    Client sender(rnr);
    OK(sender.set_retry_time(60'000'000));
    for (uint64_t number = 0; number < messages; number++) OK(sent(sender, &number, 8, name, number * 7 % window));
  });
  for (uint64_t number = 0; number < messages; number++) {
    fi_cq_err_entry entry = receiver.next();
    EQUAL(into[entry.tag], number);
    OK(receiver.receive_tagged(into + entry.tag, 8, entry.tag));
  }
}

TEST(rnr_an_arrival_wakes_the_receiver) {
  Client sender(rnr), receiver(rnr);
  OK(receiver.receive_tagged(pages(page), 8, 0));
  CHECK(eventually([&] { return receiver.try_wait() == 0 && !receiver.fires(0); }));
  OK(sent(sender, pages(page), 100, receiver.name()));
  CHECK(receiver.fires(30'000));
  fi_cq_err_entry entry = receiver.next();
  EQUAL(entry.err, FI_ETRUNC);
  EQUAL(entry.olen, 92);
}

TEST(tags_pick_the_oldest_receive_that_matches) {
  for (bool is_rnr : {false, true}) {
    Client sender({.caps = all_messages, .rnr = is_rnr}), receiver({.caps = all_messages, .rnr = is_rnr});
    char *into = pages(page);
    OK(receiver.receive_tagged(into, 1, 0x20));
    OK(receiver.receive_tagged(into + 1, 1, 0x10, 0x0f));
    OK(receiver.receive_tagged(into + 2, 1, 0x13));
    for (auto [tag, place] : {std::pair(0x13, 1), {0x13, 2}, {0x20, 0}}) {
      OK(sent(sender, pages(page), 1, receiver.name(), tag));
      fi_cq_err_entry entry = receiver.next();
      EQUAL(entry.op_context, into + place);
      EQUAL(entry.tag, tag);
      EQUAL(entry.flags, FI_TAGGED | FI_RECV);
    }
    EQUAL(sender.send_tagged(into, 1, receiver.name(), 1ull << (is_rnr ? 40 : 48)), -FI_EINVAL);
  }
}

TEST(rnr_takes_an_untagged_message_for_tag_0) {
  Client sender(rnr), receiver(rnr);
  OK(receiver.receive_tagged(pages(page), page, 0));
  OK(sender.send(pages(page), 8, receiver.name()));
  EQUAL(receiver.next().len, 8);
}

TEST(rnr_and_the_default_protocol_share_only_rma) {
  Client client(rnr), other({.caps = all_messages}), deaf({.caps = FI_RMA, .rnr = true});
  char *memory = pages(page);
  OK(client.receive_tagged(memory, page, 0));
  OK(other.receive_tagged(memory, page, 0));
  EQUAL(deaf.receive_tagged(memory, page, 0), -FI_ENOSYS);
  EQUAL(sent(client, memory, 8, other.name()), portal_not_found);
  EQUAL(sent(other, memory, 8, client.name()), portal_not_found);
  EQUAL(sent(client, memory, 8, deaf.name()), portal_not_found);
  OK(other.written(pages(page), page, deaf.expose(memory, page)));
}

TEST(rnr_trusts_descriptors_and_maps_nothing) {
  Client client(trusting_rnr);
  char *memory = patterned(2 * page);
  fid_mr *mr;
  OK(client.try_register(memory, 2 * page, FI_SEND | FI_RECV, &mr));
  EQUAL(counters(getpid(), 0).list_entries, 1);
  int64_t lookups = sim_cxi_own_figure("buffer_lookups");
  OK(client.receive_tagged(memory + page, page, 0, 0, fi_mr_desc(mr)));
  OK(client.send_tagged(memory, page, client.name(), 0, fi_mr_desc(mr)));
  CHECK(!client.next().err && !client.next().err);
  OK(memcmp(memory, memory + page, page));
  EQUAL(sim_cxi_own_figure("buffer_lookups"), lookups);
  OK(client.receive_tagged(memory, page, 0, 0, fi_mr_desc(mr)));
  OK(fi_close(&client.endpoint->fid));
  OK(fi_close(&mr->fid));
  EQUAL(counters(getpid(), 0).list_entries, 0);
}

CAUGHT(8, rnr_a_receive_beyond_its_descriptor) {
  Client client(trusting_rnr);
  char *memory = pages(2 * page);
  client.receive_tagged(memory + 1, page, 0, 0, fi_mr_desc(client.enabled_mr(memory, page)));
}

CAUGHT(8, rnr_a_send_beyond_its_descriptor) {
  Client client(trusting_rnr);
  char *memory = pages(2 * page);
  client.send_tagged(memory + 1, page, client.name(), 0, fi_mr_desc(client.enabled_mr(memory, page)));
}

CAUGHT(10, rnr_an_mr_closed_under_a_posted_receive) {
  Client client(trusting_rnr);
  char *memory = pages(page);
  fid_mr *mr = client.enabled_mr(memory, page);
  OK(client.receive_tagged(memory, page, 0, 0, fi_mr_desc(mr)));
  fi_close(&mr->fid);
}

CAUGHT(14, rnr_a_receive_without_a_list_entry_in_any_match_mode) {
  setenv("SIM_CXI_LIST_ENTRIES", "16", 1);
  setenv("FI_CXI_RX_MATCH_MODE", "hybrid", 1);
  Client client(rnr);
  for (int post = 0; post < 16; post++) client.receive_tagged(pages(page), page, 0);
}

TEST(rnr_receives_and_refused_sends_can_be_cancelled) {
  Client client(rnr);
  char *memory = pages(page);
  OK(client.set_retry_time(60'000'000));
  OK(client.receive_tagged(memory, page, 0));
  OK(fi_cancel(&client.endpoint->fid, memory));
  EQUAL(client.next().err, FI_ECANCELED);
  OK(client.send_tagged(memory, page, client.name(), 0));
  CHECK(client.stays_quiet());
  CHECK(eventually([&] { return fi_cancel(&client.endpoint->fid, memory) == 0; }));
  EQUAL(client.next().err, FI_ECANCELED);
}

TEST(rnr_a_restarted_receiver_inherits_no_receives) {
  char *old_memory = pages(page), *memory = pages(page);
  uint64_t &old_name = shared<uint64_t>();
  Client sender(rnr);
  OK(sender.set_retry_time(0));
  kill_child(spawn([&] {
    auto *receiver = new Client(rnr);
    OK(receiver->receive_tagged(old_memory, page, 0));
    old_name = receiver->name();
  }));
  Client receiver(rnr);
  EQUAL(receiver.name(), old_name);
  EQUAL(sent(sender, patterned(page), page, old_name), entry_not_found);
  OK(receiver.receive_tagged(memory, page, 0));
  OK(sent(sender, patterned(page), page, old_name));
  CHECK(memory[0] && !old_memory[0]);
}

TEST(rnr_loses_no_receive_to_senders_that_are_killed) {
  constexpr size_t receives = 4, length = 4 * mebibyte;
  Client receiver(rnr), last(rnr);
  char *into = pages(receives * length), *source = patterned(length);
  uint64_t name = receiver.name();
  auto repost = [&] {
    for (receiver.poll(); !receiver.completed.empty();) OK(receiver.receive_tagged(receiver.next().op_context, length, 0));
  };
  for (size_t index = 0; index < receives; index++) OK(receiver.receive_tagged(into + index * length, length, 0));
  for (int round = 0; round < 10; round++) {
    pid_t pid = start([&] {
      Client sender(rnr);
      for (int send = 0; send < 10'000; send++) sent(sender, source, length, name);
    });
    for (double end = seconds() + 0.03; seconds() < end;) repost();
    kill_child(pid);
  }
  OK(last.set_retry_time(0));
  EQUAL(sent(last, source, 8, name, 1), entry_not_found);
  for (size_t index = 0; index <= receives; index++) repost();
  for (size_t index = 0; index < receives; index++) OK(sent(last, source, 8, name));
}

TEST(each_nic_of_each_node_has_its_own_address) {
  auto *addresses = reinterpret_cast<uint32_t *>(pages(page));
  for (int node = 0; node < 2; node++) {
    kill_child(spawn([&] {
      setenv("SIM_CXI_NODE", node ? "7" : "0", 1);
      fi_info *info;
      OK(get_info(new_hints(rnr), &info));
      for (int nic = 0; info; info = info->next) addresses[4 * node + nic++] = static_cast<uint32_t *>(info->nic->prov_attr)[1];
    }));
  }
  EQUAL(std::set(addresses, addresses + 8).size(), 8);
}

} // namespace
