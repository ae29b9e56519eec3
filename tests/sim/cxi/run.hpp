// The memory that all processes of a run share: it stands for the NICs and the network.
//
// Nothing here is locked, since a process may be suspended or killed at any instruction.
// All zeroes is the initial state, and pages cost nothing until they are used.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <pthread.h>
#include <sys/types.h>

namespace cxi {

constexpr unsigned node_count = 8;
constexpr unsigned nic_count = 5;
constexpr unsigned unplugged_nic = 4;
constexpr unsigned port_count = 511;
constexpr unsigned region_count = 65536;
constexpr unsigned process_count = 1024;
constexpr unsigned posted_count = 1024;
constexpr unsigned retry_count = 2048;
constexpr size_t eager_capacity = 4097, packet_size = 2048;

using Word = std::atomic<uint64_t>;
using Time = uint64_t; // nanoseconds of CLOCK_MONOTONIC
constexpr Time microsecond = 1000, millisecond = 1000 * microsecond, second = 1000 * millisecond;
constexpr Time never = UINT64_MAX;
Time now();

// Names one thing for the whole run, and the process that holds it. Never 0.
using Ticket = uint64_t;

// An endpoint's name, laid out as cxi's.
struct Name {
  uint32_t port : 9;
  uint32_t nic : 20;
  uint32_t unused : 3;
  uint32_t vni;

  static Name of(unsigned node, unsigned nic, unsigned port);
  bool exists() const;
  unsigned node_index() const;
  unsigned nic_index() const;
  uint32_t id() const { return nic << 9 | port; }
};

// Cassini's return codes, which a client sees as prov_errno.
enum class Code : int {
  ok = 1,
  undeliverable = 2,
  disabled = 3,
  no_entry = 18,
  no_vni = 25,
  no_port = 26,
  target_cancelled = 29,
  no_translation = 36,
  cancelled = 54,
};

enum Total {
  rma_bytes_out,
  rma_bytes_in,
  rma_ops_out,
  rma_ops_in,
  message_bytes_out,
  message_bytes_in,
  rules_broken,
  refused_sends,
  dropped_sends,
  total_count,
};
enum Gauge { open_domains, open_endpoints, open_mrs, list_entries, table_entries, gauge_count };
// From `failing_rma` on, they count operations or describe those that are counted.
enum Fault { link_down, endless_eagain, rate_limit, failing_rma, lost_acks, failing_transmits, transmit_code, transmit_arrives, fault_count };

// The counters and faults of one process, or of the run.
struct Ledger {
  Word totals[nic_count][total_count];
  Word faults[nic_count + 1][fault_count]; // the last row holds counts that all NICs draw on
};

struct Envelope {
  enum Kind { eager, offer, ack, drops, resume } kind; // the last two are flow control's
  uint64_t sequence;
  Ticket from, to;
  Name source;
  uint64_t length;
  uint64_t key; // of the region that holds an offered message
  uint64_t data, tag;
  bool has_data, tagged;
  Code code; // of an ack
};

// The copy that a process is making to or from a region. The kernel reads `address` and `length`
// as the iovec, so whoever closes the region can empty a copy that has not yet begun.
struct Copy {
  Word address, length;
  Word region;
  std::atomic<pid_t> thread;
};

constexpr size_t cuda_piece = 256 << 10;

// The copy that a process asks a peer to make, to or from the peer's CUDA memory.
struct CudaRequest {
  enum State : uint32_t { idle, asked, done, revoked, bad_address };
  std::atomic<uint32_t> state;
  Word ticket; // the region's
  uint64_t region, address, length;
  bool write;
  char bytes[cuda_piece];
};

struct Process {
  std::atomic<pid_t> pid;
  std::atomic<unsigned> node;
  Word first_ticket;
  pthread_mutex_t heartbeat; // robust; held by the NIC thread, so the kernel marks a death in it
  std::atomic<uint32_t> doorbell, asleep, cuda_doorbell;
  Word news[nic_count][(port_count + 1) / 64]; // a bit for each port that has some
  Word inbox; // its segment's id plus 1, or 0
  Word has_letters;
  Copy copy;
  Word gauges[nic_count][gauge_count];
  Ledger ledger;

  bool running() const;
  void wake();
};

struct Port {
  Word endpoint;
  Word vni;
  Word protocol; // of the messages that it receives, or 0
  Word events, event_slots; // of its receive side, which only reading the CQ empties
  Word news;
  Word flow; // 0, or a mark that the portal is disabled and the count of drops
  std::atomic<int64_t> spare_receives; // less the messages that the NIC holds for want of one
  Word overflow_used, overflow_size, list_entry_limit;
  Word slots_used, arrivals;
  Word retried_until; // packets for it are among the retries
};

struct Region {
  Word ticket;
  Word endpoint, key, address, length, access;
  Word closed;
  // Operations that have begun to arrive: the ticket, then 16 bits that count them. One whose process
  // has died is never counted out, so the count holds only until `awaited_until`.
  Word begun, awaited_until;
  Word retried_until;
};

// A receive of FI_PROTO_CXI_RNR. `state` is 0, or a phase and a ticket: the sender's while it has
// its claim, and otherwise the receive's.
struct Posted {
  enum Phase { waiting = 1, claimed, filled, abandoned };
  static uint64_t state_of(Ticket ticket, Phase phase) { return ticket << 3 | phase; }
  static Phase phase(uint64_t state) { return Phase(state & 7); }
  static Ticket ticket(uint64_t state) { return state >> 3; }

  Word state, tag, ignore;
  Region region;
  Envelope envelope;
};

struct Access {
  Name target;
  Ticket endpoint;
  uint64_t key, offset;
  size_t length;
  bool write;
};

// A packet that a dead link has stopped, which the NIC's retry handler sends again.
struct Packet {
  Access access;
  Ticket source;
  unsigned source_nic;
  size_t skip, length;
  uint64_t region; // the index of the one in which its operation began, if `begun_in` is not 0
  Ticket begun_in;
  Time due, period, expires;
};

// A write's packet, kept with its target's NIC so that it outlives the writer's process.
struct Retry {
  Word taken_until;
  Word written; // equals `taken_until` once the rest is there
  Packet packet;
  char bytes[packet_size];
};

struct Nic {
  Word out_free_at, in_free_at;
  Port ports[port_count + 1];
  Region regions[region_count];
  Word retries_used;
  Retry retries[retry_count];
  Posted posted[port_count + 1][posted_count];
};

struct Run {
  Word tickets;
  Word processes_used;
  Ledger ledger;
  Process processes[process_count];
  CudaRequest cuda_requests[process_count];
  Nic nics[node_count][nic_count];
};

Run &run();
Process &self();
Nic &nic_at(Name name);
Port &port_at(Name name);
Posted *posted_at(Name name);

// False when the port's event queue is full.
bool take_event_slot(Port &port);
// Tells the endpoint's process to look at its port.
void announce(Name name, Ticket endpoint);

void futex_wait(std::atomic<uint32_t> &word, uint32_t value, Time until);
void futex_wake(std::atomic<uint32_t> &word);
// Starts a thread that takes none of the application's signals.
pthread_t start_thread(void *(*body)(void *));

void raise_to(Word &word, uint64_t value);

Ticket new_ticket();
Process &holder(Ticket ticket);
bool held(Ticket ticket); // by a process that still lives

void count(Process &process, unsigned nic, Total total, uint64_t amount);
void adjust(unsigned nic, Gauge gauge, int64_t change);
uint64_t in_use(unsigned node, unsigned nic, Gauge gauge);
// Takes from a resource that the node's processes share on this NIC.
bool reserve(unsigned nic, Gauge gauge, uint64_t amount, uint64_t limit);

uint64_t fault(const Process &process, unsigned nic, Fault fault);
// Counts one down, and returns the row of faults that it was in, or null.
const Word *use_fault(unsigned nic, Fault fault);
bool link_up(const Process &process, unsigned nic);

[[noreturn, gnu::format(printf, 1, 2)]] void fatal(const char *format, ...);
// Where cxi would hang, abort or corrupt memory.
[[noreturn, gnu::format(printf, 3, 4)]] void broken(int rule, unsigned nic, const char *format, ...);

} // namespace cxi
