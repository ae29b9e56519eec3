// A run at the size of a site: a thousand peers, and a node's worth of MRs.
#include "client.hpp"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string>
#include <unistd.h>
#include <vector>

namespace {

constexpr Options tagged_rnr{.caps = FI_TAGGED | FI_RMA, .rnr = true};
constexpr unsigned nodes = 8, nics = 4;

Options on_nic(Options options, unsigned nic) { return options.nic = nic, options; }

// What the test and its processes share.
struct Rounds {
  std::atomic<uint64_t> target, round, finished;
};

// Each of its peers has three endpoints, and sends one message in each round.
void run_peers(unsigned node, unsigned count, Rounds &rounds) {
  setenv("SIM_CXI_NODE", std::to_string(node).c_str(), 1);
  char *memory = pages(page);
  std::vector<Client> senders;
  for (unsigned peer = 0; peer < count; peer++) {
    Client receiver(on_nic(tagged_rnr, peer % nics));
    for (int receive = 0; receive < 80; receive++) OK(receiver.receive_tagged(memory, page, 0));
    Client(on_nic({.caps = FI_RMA, .rnr = true}, peer % nics)).expose(memory, page);
    OK(senders.emplace_back(on_nic(tagged_rnr, peer % nics)).set_retry_time(60'000'000));
  }
  for (uint64_t round = 1; round <= 2; round++) {
    CHECK(eventually([&] { return sleep_ms(5), rounds.round == round; }));
    for (Client &sender : senders) OK(sender.send_tagged(memory, 8, rounds.target, 0));
    size_t ended = 0;
    CHECK(eventually([&] {
      for (Client &sender : senders) ended += sender.poll();
      return ended == count;
    }));
    for (Client &sender : senders) OK(sender.next().err);
    rounds.finished += count;
  }
}

pid_t spawn_target(Rounds &rounds, std::atomic<uint64_t> &received) {
  rounds.target = 0;
  pid_t pid = start([&] {
    Client target(tagged_rnr);
    char *memory = pages(page);
    for (int receive = 0; receive < 64; receive++) OK(target.receive_tagged(memory, page, 0));
    rounds.target = target.name();
    for (; !target.next().err; received++) OK(target.receive_tagged(memory, page, 0));
  });
  CHECK(eventually([&] { return rounds.target != 0; }));
  return pid;
}

TEST(scale_a_thousand_peers_outlive_a_pause_and_a_restart) {
  constexpr unsigned processes = 12, each = 84, survivors = 8;
  Rounds &rounds = shared<Rounds>();
  auto &received = shared<std::atomic<uint64_t>>();
  pid_t target = spawn_target(rounds, received);
  std::vector<pid_t> pids;
  for (unsigned index = 0; index < processes; index++) pids.push_back(start([&] { run_peers(index % nodes, each, rounds); }));
  CHECK(eventually([&] { return sleep_ms(5), counters(SIM_CXI_ALL, SIM_CXI_ALL).endpoints == 3 * processes * each + 1; }));
  suspend(target);
  rounds.round = 1;
  CHECK(eventually([&] { return counters(target, 0).message_bytes_in == 64 * 8; }));
  OK(kill(target, SIGCONT));
  CHECK(eventually([&] { return rounds.finished == processes * each && received == processes * each; }));
  for (unsigned index = survivors; index < processes; index++) kill_child(pids[index]);
  kill_child(target);
  spawn_target(rounds, received);
  rounds.round = 2;
  CHECK(eventually([&] { return received == (processes + survivors) * each; }));
}

TEST(scale_eight_processes_hold_12_000_mrs_on_each_nic) {
  constexpr unsigned processes = 8, each = 1500;
  auto *targets = reinterpret_cast<Target *>(pages(processes * nics * each * sizeof(Target)));
  for (unsigned index = 0; index < processes; index++) {
    spawn([&] {
      std::vector<Client> owners;
      for (unsigned nic = 0; nic < nics; nic++) owners.emplace_back(Options{.nic = nic, .rnr = true});
      for (unsigned range = 0; range < each; range++) {
        char *memory = gpu_memory(page);
        for (unsigned nic = 0; nic < nics; nic++) {
          fid_mr *local;
          OK(owners[nic].try_register(memory, page, FI_READ | FI_WRITE, &local));
          targets[(index * each + range) * nics + nic] = owners[nic].expose(memory, page);
        }
      }
    });
  }
  EQUAL(counters(SIM_CXI_ALL, 3).list_entries, processes * (each + 1));
  Client writer({.rnr = true});
  char *source = patterned(page);
  for (unsigned index = 0; index < processes * nics * each; index++) OK(writer.write(source, 8, targets[index]));
  for (unsigned index = 0; index < processes * nics * each; index++) OK(writer.next().err);
}

TEST(scale_a_full_mr_cache_maps_an_allocation_again) {
  setenv("FI_MR_CACHE_MAX_COUNT", "1", 1);
  Client client;
  for (int64_t mapped : {1, 3}) {
    char *memory = gpu_memory(mebibyte);
    client.expose(memory, page);
    client.expose(memory + page, page);
    EQUAL(sim_cxi_own_figure("gpu_bytes_mapped"), mapped * mebibyte);
  }
}

} // namespace
