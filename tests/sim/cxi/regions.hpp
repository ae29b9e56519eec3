// The memory that peers can reach by key, and the copies that reach it.
#pragma once

#include "memory.hpp"
#include "run.hpp"

namespace cxi {

// The bits of a provider key, as cxi has them.
namespace key {
constexpr uint64_t provider = 1ull << 63, cached = 1ull << 62, optimized = 1ull << 61;
constexpr uint64_t id_mask = 0xffff, sequence_mask = (1ull << 44) - 1;
constexpr unsigned sequence_shift = 16;
constexpr uint64_t optimized_provider_ids = 92, optimized_client_keys = 100;
// Marks the buffer of a large send. No well-formed key has this without `provider`.
constexpr uint64_t message = 1ull << 60;

bool well_formed(uint64_t key);
bool is_optimized(uint64_t key);
} // namespace key

// Says where the region's bytes are.
void describe(Region &region, const Mapping &mapping, const void *buffer, size_t length);

// Null when the NIC's table is full.
Region *expose(Name name, Ticket endpoint, uint64_t key, const char *address, size_t length, uint64_t access);

// On return no copy touches the region, and none ever will, even by a process now suspended.
void revoke(Region &region);

// Lets no new operation into the region.
void close_to_new(Region &region);

// Whether an operation that has begun in the region may still reach it.
bool is_awaited(const Region &region);

// What the target NIC says to an access, before any byte moves.
enum class Verdict { allowed, unknown_key, refused, reused_slot };

struct Match {
  Verdict verdict;
  Region *region;
  Ticket ticket;
  uint64_t address;
};

Match look_up(const Access &access);

// The NIC matches only an operation's first packet, and keeps the result until the last.
void begin_in(const Match &match);
void expect_more(const Match &match);
void end_in(Match &match); // does nothing to an empty match, and leaves one

enum class Copied { all, revoked, peer_gone, bad_address };

// Moves `length` bytes, which start `skip` bytes into the access. One thread of a process at a time.
Copied copy(const Access &access, const Match &match, size_t skip, char *local, size_t length);

} // namespace cxi
