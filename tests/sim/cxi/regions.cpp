#include "regions.hpp"

#include "cuda.hpp"
#include "settings.hpp"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <rdma/fabric.h>
#include <sys/uio.h>
#include <unistd.h>

namespace cxi {
namespace {

constexpr unsigned probe_length = 96, begun_bits = 16;
constexpr uint64_t being_filled = 1ull << 63;

bool has_id(uint64_t value) { return (value & (key::provider | key::cached)) == key::provider; }

// An optimized provider key addresses a slot: the NIC never sees its sequence number.
uint64_t seen_by_nic(uint64_t value) {
  return has_id(value) && value & key::optimized ? value & (key::provider | key::optimized | key::id_mask) : value;
}

Region &probe(Name name, uint64_t value, unsigned step) {
  // Hashing the id alone keeps a long run on the same few pages.
  uint64_t stable = has_id(value) ? value & key::id_mask : value;
  uint64_t hash = (stable + (uint64_t(name.port) << 20)) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  return nic_at(name).regions[((hash >> 40) + step) % region_count];
}

uint64_t identity(const Region &region) {
  return reinterpret_cast<const char *>(&region) - reinterpret_cast<const char *>(&run());
}

// A stop signal takes effect only between system calls, so a stopped thread is not inside a copy.
bool may_be_in_kernel(pid_t process, pid_t thread) {
  char path[64], text[256] = {};
  snprintf(path, sizeof path, "/proc/%d/task/%d/stat", process, thread);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return errno != ENOENT && errno != ESRCH;
  ssize_t length = read(file, text, sizeof text - 1);
  close(file);
  const char *name_end = length > 0 ? strrchr(text, ')') : nullptr;
  return name_end && !strchr("TtZX", name_end[2]);
}

} // namespace

bool key::well_formed(uint64_t value) {
  if (!(value & provider)) return value <= UINT32_MAX;
  return value & cached || !(value & optimized) || (value & id_mask) < optimized_provider_ids;
}

bool key::is_optimized(uint64_t value) {
  return value & provider ? value & optimized : settings().optimized_mrs && value < optimized_client_keys;
}

void describe(Region &region, const Mapping &mapping, const void *buffer, size_t length) {
  region.address = reinterpret_cast<uint64_t>(mapping.for_nic(buffer));
  region.length = length;
}

Region *expose(Name name, Ticket endpoint, uint64_t key, const char *address, size_t length, uint64_t access) {
  Ticket ticket = new_ticket();
  for (unsigned step = 0; step < probe_length; step++) {
    Region &region = probe(name, key, step);
    Ticket old = region.ticket;
    if (held(old & ~being_filled) || !region.ticket.compare_exchange_strong(old, ticket | being_filled)) continue;
    region.endpoint = endpoint;
    region.key = key;
    region.address = reinterpret_cast<uint64_t>(address);
    region.length = length;
    region.access = access;
    region.closed = region.awaited_until = region.retried_until = 0;
    region.begun = ticket << begun_bits;
    region.ticket = ticket;
    return &region;
  }
  return nullptr;
}

namespace {

void count_begun(const Match &match, int change) {
  Word &begun = match.region->begun;
  for (uint64_t old = begun; old >> begun_bits == match.ticket && !begun.compare_exchange_weak(old, old + change);) {}
}

void await_copies(const Region &region, bool empties) {
  for (uint64_t index = 0, end = run().processes_used; index < end; index++) {
    Process &process = run().processes[index];
    while (process.copy.region == identity(region)) {
      if (empties) process.copy.length = 0;
      if (!may_be_in_kernel(process.pid, process.copy.thread)) break;
      usleep(20);
    }
  }
}

} // namespace

void revoke(Region &region) {
  region.ticket = 0;
  await_copies(region, true);
  if (cuda::is_marked(region.address)) cuda::await_service();
}

// A NIC takes no page faults, so a copy that is stuck in one here must not outlast the close.
void close_to_new(Region &region) {
  region.closed = 1;
  await_copies(region, false);
}

bool is_awaited(const Region &region) {
  return now() < region.retried_until || (region.begun % (1 << begun_bits) && now() < region.awaited_until);
}

void begin_in(const Match &match) {
  expect_more(match);
  count_begun(match, 1);
}

void expect_more(const Match &match) { raise_to(match.region->awaited_until, now() + settings().error_delay_ns + second); }

void end_in(Match &match) {
  if (match.region) count_begun(match, -1);
  match = {};
}

Match look_up(const Access &access) {
  Verdict verdict = Verdict::unknown_key;
  for (unsigned step = 0; step < probe_length; step++) {
    Region &region = probe(access.target, access.key, step);
    Ticket ticket = region.ticket;
    if (!ticket || ticket & being_filled || region.endpoint != access.endpoint || region.closed) continue;
    uint64_t key = region.key, address = region.address, length = region.length, rights = region.access;
    if (region.ticket != ticket || seen_by_nic(key) != seen_by_nic(access.key)) continue;
    // Cached keys are addresses, so several regions can share one: keep looking after a refusal.
    verdict = Verdict::refused;
    if (access.offset > length || access.length > length - access.offset) continue;
    if (!(rights & (access.write ? FI_REMOTE_WRITE : FI_REMOTE_READ))) continue;
    return {key == access.key ? Verdict::allowed : Verdict::reused_slot, &region, ticket, address + access.offset};
  }
  return {verdict, nullptr, 0, 0};
}

namespace {

Copied copy_on_host(const Access &access, const Match &match, size_t skip, char *local, size_t length) {
  Copy &shared = self().copy;
  pid_t peer = holder(access.endpoint).pid;
  auto move = access.write ? process_vm_writev : process_vm_readv;
  Copied outcome = Copied::all;
  shared.thread = gettid();
  for (size_t done = 0; done < length && outcome == Copied::all;) {
    // In this order: `revoke` either sees the announcement, or is seen by the check that follows it.
    shared.address = match.address + skip + done;
    shared.length = length - done;
    shared.region = identity(*match.region);
    if (match.region->ticket != match.ticket) {
      outcome = Copied::revoked;
      break;
    }
    iovec here{local + done, length - done};
    ssize_t moved = move(peer, &here, 1, reinterpret_cast<const iovec *>(&shared.address), 1, 0);
    if (moved >= 0) done += moved;
    else if (errno == EFAULT) outcome = Copied::bad_address;
    else if (errno == ESRCH || !held(access.endpoint)) outcome = Copied::peer_gone;
    else fatal("cannot reach the memory of process %d (%s): a run needs one user, in one user namespace", peer, strerror(errno));
  }
  shared.region = 0;
  return outcome;
}

Copied copy_by_peer(const Access &access, const Match &match, size_t skip, CudaRequest &request, size_t length) {
  request.ticket = match.ticket;
  request.region = identity(*match.region);
  request.address = match.address + skip;
  request.length = length;
  request.write = access.write;
  switch (cuda::ask(request, access.endpoint)) {
  case CudaRequest::done: return Copied::all;
  case CudaRequest::revoked: return Copied::revoked;
  case CudaRequest::bad_address: return Copied::bad_address;
  default: return Copied::peer_gone;
  }
}

// Between this process's buffer and its request's. The system call reports a bad address, where memcpy would crash.
bool stage(char *local, char *staged, size_t length, bool outward) {
  if (cuda::is_marked(local)) return outward ? cuda::copy(staged, local, length) : cuda::copy(local, staged, length);
  iovec here{staged, length}, there{local, length};
  return (outward ? process_vm_readv : process_vm_writev)(getpid(), &here, 1, &there, 1, 0) == ssize_t(length);
}

} // namespace

Copied copy(const Access &access, const Match &match, size_t skip, char *local, size_t length) {
  bool peer_has_cuda = cuda::is_marked(match.address);
  if (!peer_has_cuda && !cuda::is_marked(local)) return copy_on_host(access, match, skip, local, length);
  CudaRequest &request = run().cuda_requests[&self() - run().processes];
  for (size_t done = 0; done < length; done += cuda_piece) {
    size_t piece = std::min(cuda_piece, length - done);
    if (access.write && !stage(local + done, request.bytes, piece, true)) return Copied::bad_address;
    Copied outcome = peer_has_cuda ? copy_by_peer(access, match, skip + done, request, piece)
                                   : copy_on_host(access, match, skip + done, request.bytes, piece);
    if (outcome != Copied::all) return outcome;
    if (!access.write && !stage(local + done, request.bytes, piece, false)) return Copied::bad_address;
  }
  return Copied::all;
}

} // namespace cxi
