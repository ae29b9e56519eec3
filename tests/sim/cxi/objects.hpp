// The provider's objects within one process. One lock, `Host::mutex`, guards them all.
#pragma once

#include "memory.hpp"
#include "regions.hpp"
#include "run.hpp"
#include "settings.hpp"

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

namespace cxi {

constexpr size_t inject_size = 192, max_message_size = UINT32_MAX;
constexpr uint64_t completion_levels = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
constexpr uint64_t read_flags = FI_COMPLETION | FI_MORE | FI_FENCE | completion_levels;
constexpr uint64_t write_flags = read_flags | FI_INJECT;
constexpr uint64_t send_flags = write_flags | FI_REMOTE_CQ_DATA;
constexpr uint64_t receive_flags = FI_COMPLETION | FI_MULTI_RECV | FI_MORE;
constexpr uint64_t write_order = FI_ORDER_WAW | FI_ORDER_RMA_WAW;

constexpr uint64_t tag_mask(bool rnr) { return (1ull << (rnr ? 40 : 48)) - 1; }

// Whether `caps` allow FI_SEND or FI_RECV for `kinds` of message. Naming neither allows both.
constexpr bool allows(uint64_t caps, uint64_t direction, uint64_t kinds = FI_MSG | FI_TAGGED) {
  return caps & kinds && (caps & direction || !(caps & (FI_SEND | FI_RECV)));
}

template <class Result, class... Arguments> Result unsupported(Arguments...) { return -FI_ENOSYS; }

// Each object derives from its fid_* struct, and that begins with the fid.
template <class Object> Object &object(void *fid) {
  return static_cast<Object &>(*static_cast<typename Object::Fid *>(fid));
}

class Random {
public:
  explicit Random(uint64_t stream = 0) : state_(settings().seed * 0x2545f4914f6cdd1d + stream * 0xd1342543de82ef95) {}
  uint64_t below(uint64_t bound) {
    uint64_t value = state_ += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return (value ^ value >> 31) % bound;
  }
  bool one_in(uint64_t odds) { return below(odds) == 0; }

private:
  uint64_t state_;
};

// The call that is using an object, where the client promised not to overlap calls.
using Occupant = std::shared_ptr<std::atomic<const char *>>;
inline Occupant new_occupant() { return std::make_shared<std::atomic<const char *>>(nullptr); }

struct Endpoint;
struct Mr;

struct Fabric : fid_fabric {
  using Fid = fid_fabric;
  std::atomic<unsigned> domains = 0;
};

struct Domain : fid_domain {
  using Fid = fid_domain;
  Fabric *fabric;
  unsigned nic;
  AuthKey auth_key;
  fi_threading threading;
  bool hmem, provider_keys, optimized_mrs, key_cache, match_events, hybrid_descriptors;
  unsigned children, remote_mrs;
  uint64_t key_sequence, next_mr_id;
  std::vector<uint64_t> free_mr_ids;
  std::unordered_set<uint64_t> client_keys;
  std::unordered_map<const void *, Mr *> descriptors;
  Occupant occupant = new_occupant();
};

struct Av : fid_av {
  using Fid = fid_av;
  struct Entry {
    Name name;
    unsigned references;
  };
  Domain *domain;
  unsigned endpoints;
  std::vector<Entry> entries;
  std::set<fi_addr_t> free_indexes;
  std::unordered_map<uint32_t, fi_addr_t> indexes;

  Entry &at(fi_addr_t address, const char *call);
};

struct Mr : fid_mr {
  using Fid = fid_mr;
  Domain *domain;
  Endpoint *endpoint;
  const void *buffer;
  size_t length;
  uint64_t access;
  bool enabled, counts_events, has_id, has_list_entry, has_table_entry;
  unsigned operations; // local ones, whose completion the client has not yet asked for
  std::shared_ptr<Mapping> mapping;
  Region *region;
};

struct Cq : fid_cq {
  using Fid = fid_cq;
  Domain *domain;
  fi_wait_obj wait_object;
  size_t entry_size, size;
  int fd = -1;
  bool armed;
  Random random;
  std::vector<Endpoint *> endpoints;
  std::deque<fi_cq_err_entry> entries;
  Occupant occupant = new_occupant();

  void fire();
};

struct Receive {
  void *context;
  char *buffer;
  size_t length, used;
  uint64_t flags, tag, ignore; // FI_MSG or FI_TAGGED is among the flags
  std::shared_ptr<Mapping> mapping;
  Mr *mr; // of a descriptor that is trusted
  unsigned filling; // messages matched and not yet complete
  bool posted, cancelled, has_list_entry;
};

struct Op {
  // A pull fetches a large message once it has matched. A landing is the end of a write, which
  // the target NIC holds after the completion unless it was asked to flush. A control is flow control's.
  enum Kind { read, write, send, pull, landing, control } kind;
  uint64_t flags, data, tag; // a tagged send has FI_TAGGED among its flags
  void *context;
  Access access;
  const void *buffer;
  char *local; // `buffer` as the NIC reaches it, or `copied`
  std::vector<char> copied;
  std::shared_ptr<Mapping> mapping;
  Mr *mr;

  size_t moved, paid; // `paid` bytes have had their time on the link
  Time posted, due;
  Code code = Code::ok;
  Code code_once_done = Code::ok; // a fault that lets the bytes arrive
  Region *offered;  // a send's buffer, until the receiver has pulled it
  uint64_t offer_key;
  bool rendezvous, admitted, peer_missed;
  unsigned retries; // of a send that was refused
  Time last_retry;
  bool cancelled;
  Match begun; // while only some of its bytes have reached the target

  std::shared_ptr<Receive> receive; // of a pull
  Envelope envelope;
};
using OpPtr = std::unique_ptr<Op>;

// What the NIC has reported, and no CQ call has yet collected.
struct Event {
  fi_cq_err_entry entry;
  bool reported;
  OpPtr op;
  Mr *mr = nullptr; // whose descriptor a receive had
};

struct Unexpected {
  Envelope envelope;
  std::vector<char> payload;
  bool in_software = false; // it no longer takes a list entry
};

// An endpoint's part in flow control.
struct Flow {
  struct Blocked {
    std::vector<OpPtr> dropped;
    bool told;
  };
  std::map<uint32_t, Blocked> blocked; // by peer
  bool has_drops;                      // among the events

  bool recovering;
  uint64_t drops_told;
  std::vector<Name> waiting;

  std::vector<Envelope> controls; // that have come, or that could not be sent
};

// When each endpoint that has work can go on with it.
using Turns = std::multimap<Time, Endpoint *>;

struct Endpoint : fid_ep {
  using Fid = fid_ep;
  Domain *domain;
  Av *av;
  Cq *tx_cq, *rx_cq;
  fi_tx_attr tx;
  fi_rx_attr rx;
  bool tx_selective, rx_selective;
  bool rnr; // its protocol is FI_PROTO_CXI_RNR
  Time retry_time;
  size_t min_multi_recv = 64;
  uint16_t vni;
  Name name;
  Ticket ticket; // 0 until enabled
  unsigned bound_mrs, match_list;
  bool match_list_stuck; // an MR has found no list entry
  bool in_driver;        // a call holds the endpoint's lock while it waits for the driver
  Random post_random, wire_random;
  Occupant occupant = new_occupant();

  size_t credits_used, rendezvous_sends;
  bool saturated, closing;
  std::optional<Turns::iterator> turn;
  std::deque<OpPtr> commands; // posted, and not yet fetched by the NIC
  size_t rung;                // how many of them the doorbell covers
  size_t started;
  std::deque<OpPtr> transfers, landings;
  OpPtr transfer;
  std::map<uint32_t, std::deque<OpPtr>> letters; // by peer
  std::map<uint64_t, OpPtr> offers;              // by key
  std::multimap<Time, OpPtr> failing;
  Time next_offer_check;
  std::multimap<Time, OpPtr> flights, retries; // RNR sends on their way, and those that were refused

  std::deque<std::shared_ptr<Receive>> receives;
  std::vector<std::shared_ptr<Receive>> slots; // RNR receives, as in `Nic::posted`
  size_t receives_posted;
  std::deque<Unexpected> unexpected;
  Flow flow;
  std::deque<Event> tx_events, rx_events;

  unsigned nic() const { return domain->nic; }
  bool receiving() const { return allows(rx.caps, FI_RECV); }
  uint32_t protocol() const { return rnr ? FI_PROTO_CXI_RNR : FI_PROTO_CXI; }
};

using Lock = std::unique_lock<std::mutex>;

// The answer to a read's packet goes to its buffer, whatever has become of the endpoint.
struct LateRead {
  Packet packet;
  char *local;
  std::shared_ptr<Mapping> mapping;
};

struct ClosedRegion {
  Region *region;
  std::shared_ptr<Mapping> mapping;
};

struct Host {
  std::mutex mutex;
  std::condition_variable changed;
  std::unordered_map<Ticket, Endpoint *> endpoints;
  Endpoint *by_port[nic_count][port_count + 1] = {};
  Turns turns;
  Time asleep_until = 0; // the NIC thread
  std::vector<LateRead> late_reads;
  std::vector<ClosedRegion> closed_regions;
  Time next_retry = never;
  Endpoint *advancing = nullptr;
  bool stepping = false, stopping = false;
  uint64_t descriptors_made = 0, polls = 0, waits = 0;

  std::mutex thread_mutex; // taken before `mutex`
  unsigned thread_users = 0;
  pthread_t thread;
};
Host &host();

// One call by the client: takes the lock, and catches overlap that the threading level forbids.
class Call {
public:
  Call(const char *name, Domain &domain, Endpoint *endpoint = nullptr, Cq *cq = nullptr);
  Call(const char *name, Endpoint &endpoint) : Call(name, *endpoint.domain, &endpoint) {}
  ~Call();
  Lock lock;

private:
  Occupant occupied_[3];
};

// info.cpp
int get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const fi_info *hints, fi_info **info);
bool acceptable(const fi_info &info);
bool auth_keys_valid(const fi_info &info, unsigned nic);

// The constructors, each in its object's file.
int open_domain(fid_fabric *fabric, fi_info *info, fid_domain **domain, void *context);
int open_av(fid_domain *domain, fi_av_attr *attr, fid_av **av, void *context);
int open_cq(fid_domain *domain, fi_cq_attr *attr, fid_cq **cq, void *context);
int open_endpoint(fid_domain *domain, fi_info *info, fid_ep **endpoint, void *context);
extern fi_ops_mr registration_ops;

// cq.cpp
int try_wait(fid_fabric *fabric, fid **fids, int count);
void set_error(fi_cq_err_entry &entry, Code code);

// post.cpp
extern fi_ops_msg message_ops;
extern fi_ops_tagged tagged_ops;
extern fi_ops_rma rma_ops;

// nic.cpp
void start_nic_thread();
void stop_nic_thread();
void schedule(Endpoint &endpoint);
void unschedule(Endpoint &endpoint, Lock &lock);
void help_nic(Lock &lock);

// wire.cpp
Time advance(Endpoint &endpoint, Lock &lock);
// Books time on both NICs, and says when it is over.
Time book_link(const Endpoint &endpoint, const Op &op, size_t length);
bool has_work(const Endpoint &endpoint);
void land_all(Endpoint &endpoint, Lock &lock);

// late.cpp
void retry_later(const Endpoint &endpoint, const Op &op);
void close_region(Region &region, std::shared_ptr<Mapping> mapping);
void end_closed_regions(Ticket endpoint);
Time tend_late_packets(Lock &lock);

// route.cpp
bool route(Endpoint &endpoint, OpPtr &op);
void fail(Endpoint &endpoint, OpPtr op, Code code, Time delay);
void fail_slowly(Endpoint &endpoint, OpPtr op, Code code);
void succeed(Endpoint &endpoint, OpPtr op);
void finish(Endpoint &endpoint, OpPtr op);

// letters.cpp
Envelope envelope_of(const Endpoint &endpoint, const Op &op, Envelope::Kind kind, uint64_t key = 0);
Time send_letters(Endpoint &endpoint);
Time check_offers(Endpoint &endpoint);
void empty_inbox();

// receive.cpp
ssize_t post_receive(Endpoint &endpoint, std::shared_ptr<Receive> receive);
bool cancel_receive(Endpoint &endpoint, void *context);
void unlink_receive(Endpoint &endpoint, Receive &receive);
void release_descriptor(Receive &receive);
void report_cancelled(Endpoint &endpoint, Receive &receive);
void drop_receives(Endpoint &endpoint);
void take_over_unexpected(Endpoint &endpoint);
uint64_t overflow_buffers(const Endpoint &endpoint);
void arrive(Endpoint &endpoint, const Envelope &envelope, const char *payload);
void complete_receive(Endpoint &endpoint, Receive &receive, const Envelope &envelope, const void *at, size_t length, Code code);

// flow.cpp
bool admit(const Endpoint &endpoint, const Op &op); // or else the peer's NIC has dropped the send
void take_control(Endpoint &endpoint, const Envelope &envelope);
void recover_sender(Endpoint &endpoint);
void recover(Endpoint &endpoint);
bool has_flow_events(const Endpoint &endpoint);

// rnr_send.cpp
void launch_send(Endpoint &endpoint, OpPtr op);
Time land_sends(Endpoint &endpoint, Lock &lock);
bool hold_for_retry(Endpoint &endpoint, OpPtr &op); // takes a refused send, if its time is not up
void retry_sends(Endpoint &endpoint);
bool cancel_send(Endpoint &endpoint, void *context);

// rnr_receive.cpp
void clear_slots(Name name);
bool post_in_slot(Endpoint &endpoint, std::shared_ptr<Receive> receive);
void take_arrivals(Endpoint &endpoint);
bool cancel_in_slot(Endpoint &endpoint, void *context);
void drop_slots(Endpoint &endpoint);

} // namespace cxi
