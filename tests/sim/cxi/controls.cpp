#include "objects.hpp"
#include "sim_cxi.h"

#include <algorithm>
#include <cerrno>
#include <string_view>

namespace {
using namespace cxi;

bool valid_nic(int nic) { return nic >= SIM_CXI_ALL && nic < int(nic_count); }
bool chosen(int choice, int candidate) { return choice == SIM_CXI_ALL || choice == candidate; }

Ledger *ledger_of(int pid) {
  self();
  if (pid == SIM_CXI_ALL) return &run().ledger;
  for (uint64_t index = 0; index < run().processes_used; index++)
    if (run().processes[index].pid == pid) return &run().processes[index].ledger;
  return nullptr;
}

int set_fault(int pid, int nic, Fault fault, uint64_t value) {
  if (!valid_nic(nic)) return -EINVAL;
  Ledger *ledger = ledger_of(pid);
  if (!ledger) return -ESRCH;
  bool pooled = nic == SIM_CXI_ALL && fault >= failing_rma;
  for (unsigned index = 0; index < nic_count; index++)
    if (chosen(nic, index)) ledger->faults[index][fault] = pooled ? 0 : value;
  if (pooled) ledger->faults[nic_count][fault] = value;
  return 0;
}

uint64_t own_total(Total total) {
  uint64_t sum = 0;
  for (const auto &totals : self().ledger.totals) sum += totals[total];
  return sum;
}

uint64_t all_overflow_buffers(uint64_t with_caps) {
  uint64_t buffers = 0;
  for (const auto &[ticket, endpoint] : host().endpoints)
    if ((endpoint->rx.caps & with_caps) == with_caps) buffers += overflow_buffers(*endpoint);
  return buffers;
}

unsigned longest_match_list() {
  unsigned longest = 0;
  for (const auto &[ticket, endpoint] : host().endpoints) longest = std::max(longest, endpoint->match_list);
  return longest;
}

} // namespace

int sim_cxi_read_counters(int pid, int nic, sim_cxi_counters *counters) {
  if (!valid_nic(nic) || !counters) return -EINVAL;
  Ledger *ledger = ledger_of(pid);
  if (!ledger) return -ESRCH;
  *counters = {};
  for (unsigned index = 0; index < nic_count; index++) {
    if (!chosen(nic, index)) continue;
    const Word *totals = ledger->totals[index];
    counters->rma_bytes_out += totals[rma_bytes_out];
    counters->rma_bytes_in += totals[rma_bytes_in];
    counters->rma_ops_out += totals[rma_ops_out];
    counters->rma_ops_in += totals[rma_ops_in];
    counters->message_bytes_out += totals[message_bytes_out];
    counters->message_bytes_in += totals[message_bytes_in];
    counters->rules_broken += totals[rules_broken];
    for (uint64_t place = 0; place < run().processes_used; place++) {
      const Process &process = run().processes[place];
      if (!chosen(pid, process.pid) || !process.running()) continue;
      counters->live_mrs += process.gauges[index][open_mrs];
      counters->endpoints += process.gauges[index][open_endpoints];
      counters->list_entries += process.gauges[index][list_entries];
    }
  }
  return 0;
}

int sim_cxi_set_link(int pid, int nic, int up) { return set_fault(pid, nic, link_down, !up); }
int sim_cxi_set_eagain(int pid, int nic, int on) { return set_fault(pid, nic, endless_eagain, on != 0); }
int sim_cxi_set_rate(int pid, int nic, uint64_t rate) { return set_fault(pid, nic, rate_limit, rate); }
int sim_cxi_fail_rma(int pid, int nic, uint64_t count) { return set_fault(pid, nic, failing_rma, count); }
int sim_cxi_lose_acks(int pid, int nic, uint64_t count) { return set_fault(pid, nic, lost_acks, count); }

int sim_cxi_fail_transmits(int pid, int nic, uint64_t count, int code, int delivered) {
  if (code <= int(Code::ok)) return -EINVAL;
  set_fault(pid, nic, transmit_code, code);
  set_fault(pid, nic, transmit_arrives, delivered != 0);
  return set_fault(pid, nic, failing_transmits, count);
}

int64_t sim_cxi_own_figure(const char *name) {
  std::string_view figure = name;
  Lock lock(host().mutex);
  auto endpoints = [](auto test) { return std::ranges::count_if(host().endpoints, [&](auto &entry) { return test(*entry.second); }); };
  if (figure == "gpu_bytes_mapped") return Mapping::gpu_bytes;
  if (figure == "buffer_lookups") return Mapping::lookups;
  if (figure == "refused_sends") return own_total(refused_sends);
  if (figure == "gpu_mappings_with_memhooks") return Mapping::with_memhooks;
  if (figure == "longest_match_list") return longest_match_list();
  if (figure == "dropped_sends") return own_total(dropped_sends);
  if (figure == "overflow_bytes") return all_overflow_buffers(0) * settings().overflow_buffer_size;
  if (figure == "gpu_locked_buffers") return settings().locks_overflow_buffers ? all_overflow_buffers(FI_HMEM) : 0;
  if (figure == "polls") return host().polls;
  if (figure == "waits") return host().waits;
  if (figure == "receiving_endpoints") return endpoints([](const Endpoint &endpoint) { return endpoint.receiving(); });
  if (figure == "low_latency_endpoints") return endpoints([](const Endpoint &endpoint) { return endpoint.tx.tclass == FI_TC_LOW_LATENCY; });
  return -EINVAL;
}
