// The simulator's own speed, and its cost while idle.
#include "client.hpp"

#include <cstdio>
#include <ctime>
#include <unistd.h>
#include <vector>

namespace {

// GB/s of writes to another process, with 64 in flight on each NIC.
double throughput(unsigned nics, size_t piece, uint64_t rate) {
  constexpr size_t length = 16 * mebibyte;
  char *source = patterned(length), *memory = patterned(length);
  std::vector<Peer> peers;
  std::vector<Client> clients;
  std::vector<size_t> in_flight(nics);
  for (unsigned nic = 0; nic < nics; nic++) peers.push_back(spawn_peer(memory, length, {.nic = nic}));
  for (unsigned nic = 0; nic < nics; nic++) clients.emplace_back(Options{.nic = nic, .hybrid = true});
  std::vector<void *> descriptors;
  for (Client &client : clients) descriptors.push_back(fi_mr_desc(client.enabled_mr(source, length)));
  OK(sim_cxi_set_rate(getpid(), SIM_CXI_ALL, rate));
  size_t posted = 0;
  double start = seconds();
  while (seconds() - start < 2) {
    for (unsigned nic = 0; nic < nics; nic++) {
      Client &client = clients[nic];
      for (; in_flight[nic] < 64; in_flight[nic]++, posted += piece)
        OK(client.write(source + posted % length, piece, peers[nic].target, posted % length, FI_DELIVERY_COMPLETE, descriptors[nic]));
      while (client.poll()) {}
      for (; !client.completed.empty(); in_flight[nic]--) OK(client.next().err);
    }
  }
  return double(counters(getpid(), SIM_CXI_ALL).rma_bytes_out) / (seconds() - start) / 1e9;
}

TEST(bench_large) { printf("1 MiB writes: %.2f GB/s\n", throughput(1, mebibyte, 0)); }
TEST(bench_small) { printf("4 KiB writes: %.2f GB/s\n", throughput(1, page, 0)); }
TEST(bench_one_limited_nic) { printf("1 NIC at 0.2 GB/s: %.3f GB/s\n", throughput(1, mebibyte, 200'000'000)); }
TEST(bench_four_limited_nics) { printf("4 NICs at 0.2 GB/s: %.3f GB/s\n", throughput(4, mebibyte, 200'000'000)); }

TEST(bench_idle) {
  Client client;
  OK(client.written(pages(page), page, client.expose(pages(page), page)));
  OK(client.receive(pages(page), page));
  clock_t before = clock();
  sleep_ms(2000);
  printf("idle: %.3f%% of a core\n", 100.0 * double(clock() - before) / CLOCKS_PER_SEC / 2);
}

} // namespace
