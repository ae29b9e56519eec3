/* Controls of the simulated cxi provider, exported by the library that SIM_CXI_LIBRARY names.
 *
 * Any process of a run may call them. `pid` is a process that has loaded the provider, or
 * SIM_CXI_ALL for the whole run. `nic` is the N of cxiN, or SIM_CXI_ALL. A fault set for the run
 * and one set for a process are separate: each is cleared the way it was set.
 * They return 0, -ESRCH for an unknown process, or -EINVAL.
 */
#ifndef SIM_CXI_H
#define SIM_CXI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define SIM_CXI_ALL (-1)

struct sim_cxi_counters {
  uint64_t rma_bytes_out;     /* left through the NIC: its own writes, and reads by peers */
  uint64_t rma_bytes_in;      /* entered through it: its own reads, and writes by peers */
  uint64_t rma_ops_out;       /* successful operations that it initiated */
  uint64_t rma_ops_in;        /* successful operations that it was the target of */
  uint64_t message_bytes_out;
  uint64_t message_bytes_in;
  uint64_t live_mrs;          /* open now, in living processes */
  uint64_t endpoints;         /* enabled now, in living processes */
  uint64_t list_entries;      /* held now, in living processes */
  uint64_t rules_broken;
};

int sim_cxi_read_counters(int pid, int nic, struct sim_cxi_counters *counters);

/* With `up` 0, traffic from and to the NIC stops where it is and later ends in FI_EHOSTUNREACH,
 * or in FI_EIO with the return code CANCELED. */
int sim_cxi_set_link(int pid, int nic, int up);

/* While `on`, every transmit post gives -FI_EAGAIN. */
int sim_cxi_set_eagain(int pid, int nic, int on);

/* Limits RMA and large messages in each direction; 0 goes back to SIM_CXI_RATE. */
int sim_cxi_set_rate(int pid, int nic, uint64_t bytes_per_second);

/* The next `count` RMA operations move nothing and end in FI_EIO. With SIM_CXI_ALL as `nic`,
 * that is `count` in all. A count of 0 clears the fault. */
int sim_cxi_fail_rma(int pid, int nic, uint64_t count);

/* The next `count` transmits are delivered, and yet end in FI_EHOSTUNREACH. */
int sim_cxi_lose_acks(int pid, int nic, uint64_t count);

/* The next `count` transmits, RMA or messages, end at once with the NIC's return code `code`, such as
 * 54 for CANCELED. Their bytes arrive only if `delivered`. They are counted as for sim_cxi_fail_rma. */
int sim_cxi_fail_transmits(int pid, int nic, uint64_t count, int code, int delivered);

/* A figure of the calling process, or -EINVAL:
 *   gpu_bytes_mapped            over all NICs
 *   gpu_mappings_with_memhooks  made under that monitor, which can deadlock with them
 *   buffer_lookups              buffers that were mapped, or found in the MR cache
 *   longest_match_list          the most standard MRs on one endpoint, which each RMA to it walks
 *   refused_sends               its tries of FI_PROTO_CXI_RNR sends that a receiver refused
 *   dropped_sends               its sends of the default protocol that flow control dropped
 *   overflow_bytes              pinned for unexpected messages, as a real NIC would have them
 *   gpu_locked_buffers          the overflow buffers that cxi would also lock through the GPU runtime
 *   polls                       calls of fi_cq_read
 *   waits                       calls of fi_trywait
 *   receiving_endpoints         those that can receive messages
 *   low_latency_endpoints       those that were granted that traffic class */
int64_t sim_cxi_own_figure(const char *name);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
