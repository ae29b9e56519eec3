// An endpoint's turn on the wire: fetch commands, and move RMA data in a random order, at the link's rate.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

constexpr size_t chunk_size = 256 << 10, chunks_per_turn = 16, reorder_window = 32;
constexpr size_t landing_size = 4096;
constexpr Time longest_landing = 200 * millisecond;
// A NIC thread that was kept off its core may make up this much lost time.
constexpr Time catch_up = 50 * millisecond;

bool is_late(const Op &op) { return op.kind == Op::write && !(op.flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)); }

Copied copy_unlocked(const Op &op, const Match &match, size_t skip, char *local, size_t length, Lock &lock) {
  lock.unlock();
  Copied copied = copy(op.access, match, skip, local, length);
  lock.lock();
  return copied;
}

void land_first(Endpoint &endpoint, Lock &lock) {
  OpPtr op = std::move(endpoint.landings.front());
  endpoint.landings.pop_front();
  Match match = look_up(op->access);
  if (match.verdict == Verdict::allowed && held(op->access.endpoint))
    copy_unlocked(*op, match, op->moved, op->copied.data(), op->copied.size(), lock);
}

void fetch_commands(Endpoint &endpoint, Lock &lock) {
  for (; endpoint.rung; endpoint.rung--) {
    if (endpoint.commands.front()->flags & FI_FENCE) {
      if (endpoint.started) return;
      land_all(endpoint, lock);
    }
    OpPtr op = std::move(endpoint.commands.front());
    endpoint.commands.pop_front();
    endpoint.started++;
    if (const Word *fault = use_fault(endpoint.nic(), failing_transmits)) {
      op->code_once_done = Code(fault[transmit_code].load());
      if (!fault[transmit_arrives]) {
        Code code = op->code_once_done;
        fail(endpoint, std::move(op), code, 0);
        continue;
      }
    }
    if (op->kind != Op::send) endpoint.transfers.push_back(std::move(op));
    else if (endpoint.rnr) launch_send(endpoint, std::move(op));
    else endpoint.letters[op->access.target.id()].push_back(std::move(op));
  }
}

Time book(Word &free_at, Time earliest, Time duration) {
  Time old = free_at;
  while (!free_at.compare_exchange_weak(old, std::max(old, earliest) + duration)) {}
  return std::max(old, earliest) + duration;
}

uint64_t rate_of(const Endpoint &endpoint, const Op &op) {
  uint64_t here = fault(self(), endpoint.nic(), rate_limit);
  uint64_t there = fault(holder(op.access.endpoint), op.access.target.nic_index(), rate_limit);
  uint64_t rate = here && there ? std::min(here, there) : here | there;
  return rate ? rate : settings().bytes_per_second;
}

// The next chunk moves when its time on the link is over.
void pay_for_chunk(Endpoint &endpoint, Op &op) {
  uint64_t rate = rate_of(endpoint, op);
  size_t length = std::min(op.access.length - op.moved, rate ? std::clamp<size_t>(rate / 500, 1024, chunk_size) : chunk_size);
  op.paid += length;
  if (rate) op.due = book_link(endpoint, op, length);
}

void check_protection(const Endpoint &endpoint, const Op &op, Verdict verdict) {
  const Access &access = op.access;
  if (verdict == Verdict::reused_slot)
    broken(5, endpoint.nic(), "key %#lx is stale, and would reach the newer MR in its optimized slot", access.key);
  if (verdict != Verdict::allowed && access.key & key::cached)
    broken(5, endpoint.nic(), "nothing guards the cached key %#lx, and %zu bytes at offset %lu %s", access.key, access.length,
           access.offset, verdict == Verdict::refused ? "exceed its range or access" : "are in no open MR");
}

void count_bytes(const Endpoint &endpoint, const Op &op, size_t length) {
  bool message = op.kind == Op::pull;
  Total out = message ? message_bytes_out : rma_bytes_out, in = message ? message_bytes_in : rma_bytes_in;
  count(self(), endpoint.nic(), op.access.write ? out : in, length);
  count(holder(op.access.endpoint), op.access.target.nic_index(), op.access.write ? in : out, length);
}

void check_buffer(const Endpoint &endpoint, const Op &op) {
  if (op.mapping && !op.mapping->allocated(op.buffer, op.access.length))
    broken(10, endpoint.nic(), "the buffer at %p was freed while its operation was in flight", op.buffer);
}

void hold_back(Endpoint &endpoint, const Op &op, size_t length) {
  check_buffer(endpoint, op);
  auto landing = std::make_unique<Op>();
  landing->kind = Op::landing;
  landing->access = op.access;
  landing->moved = op.access.length - length;
  landing->copied.resize(length);
  copy_local(landing->copied.data(), op.local + landing->moved, length);
  landing->due = now() + longest_landing;
  endpoint.landings.push_back(std::move(landing));
}

// Moves the chunk that has been paid for, and ends the operation if it was the last or cannot move.
void move_chunk(Endpoint &endpoint, OpPtr &op, Lock &lock) {
  if (op->kind == Op::write && endpoint.tx.msg_order & write_order) land_all(endpoint, lock);
  Match match = op->begun.region ? op->begun : look_up(op->access);
  if (held(op->access.endpoint)) check_protection(endpoint, *op, match.verdict);
  if (match.verdict != Verdict::allowed) return fail(endpoint, std::move(op), Code::no_entry, 0);

  size_t length = op->paid - op->moved;
  bool last = op->paid == op->access.length;
  if (op->begun.region) expect_more(match);
  else if (!last && op->kind != Op::pull) begin_in(op->begun = match);
  size_t held_back = last && is_late(*op) ? std::min(length, landing_size) : 0;
  switch (copy_unlocked(*op, match, op->moved, op->local + op->moved, length - held_back, lock)) {
  case Copied::all: break;
  case Copied::revoked: {
    check_protection(endpoint, *op, Verdict::unknown_key);
    Code code = op->moved ? Code::target_cancelled : Code::no_entry;
    return fail(endpoint, std::move(op), code, 0);
  }
  case Copied::peer_gone: return fail_slowly(endpoint, std::move(op), Code::no_port);
  case Copied::bad_address: check_buffer(endpoint, *op); return fail(endpoint, std::move(op), Code::no_translation, 0);
  }
  if (held_back) hold_back(endpoint, *op, held_back);
  count_bytes(endpoint, *op, length);
  op->moved = op->paid;
  if (last) succeed(endpoint, std::move(op));
}

void choose_transfer(Endpoint &endpoint) {
  bool ordered = endpoint.tx.msg_order & (write_order | FI_ORDER_RMA_RAR);
  size_t among = ordered ? 1 : std::min(endpoint.transfers.size(), reorder_window);
  auto chosen = endpoint.transfers.begin() + endpoint.wire_random.below(among);
  OpPtr op = std::move(*chosen);
  endpoint.transfers.erase(chosen);
  if (op->kind != Op::pull && !op->moved && use_fault(endpoint.nic(), failing_rma)) fail(endpoint, std::move(op), Code::no_translation, 0);
  else endpoint.transfer = std::move(op);
}

// Between two chunks, RMA makes way for an incoming message, which on a real link travels the other way.
void yield_to_pull(Endpoint &endpoint) {
  OpPtr &op = endpoint.transfer;
  if (!op || op->kind == Op::pull || op->paid != op->moved || endpoint.transfers.empty()) return;
  if (endpoint.transfers.front()->kind == Op::pull) std::swap(op, endpoint.transfers.front());
}

Time move_transfers(Endpoint &endpoint, Lock &lock) {
  OpPtr &op = endpoint.transfer;
  size_t bytes = 0;
  for (size_t chunks = 0; chunks < chunks_per_turn && bytes < chunk_size && !endpoint.closing; chunks++) {
    if (!op && endpoint.transfers.empty()) return chunks ? 0 : never;
    if (!op) choose_transfer(endpoint);
    yield_to_pull(endpoint);
    if (!op || !route(endpoint, op)) continue;
    if (op->paid == op->moved) pay_for_chunk(endpoint, *op);
    if (op->due > now()) return chunks ? 0 : op->due;
    bytes += op->paid - op->moved;
    move_chunk(endpoint, op, lock);
  }
  return 0;
}

Time report_failures(Endpoint &endpoint) {
  Time due = never;
  while (!endpoint.failing.empty() && endpoint.failing.begin()->first <= now()) {
    finish(endpoint, std::move(endpoint.failing.extract(endpoint.failing.begin()).mapped()));
    due = 0;
  }
  return endpoint.failing.empty() ? due : std::min(due, endpoint.failing.begin()->first);
}

Time land_due(Endpoint &endpoint, Lock &lock) {
  while (!endpoint.landings.empty() && endpoint.landings.front()->due <= now()) land_first(endpoint, lock);
  return endpoint.landings.empty() ? never : endpoint.landings.front()->due;
}

} // namespace

Time book_link(const Endpoint &endpoint, const Op &op, size_t length) {
  uint64_t rate = rate_of(endpoint, op);
  if (!rate) return 0;
  bool outward = op.access.write || op.kind == Op::send;
  Nic &from = nic_at(outward ? endpoint.name : op.access.target);
  Nic &to = nic_at(outward ? op.access.target : endpoint.name);
  Time duration = length * second / rate;
  Time sent = book(from.out_free_at, std::max(op.posted, now() - catch_up), duration);
  return book(to.in_free_at, sent - duration, duration);
}

void land_all(Endpoint &endpoint, Lock &lock) {
  while (!endpoint.landings.empty()) land_first(endpoint, lock);
}

// Says when the endpoint will have more to do: 0 after anything has happened.
Time advance(Endpoint &endpoint, Lock &lock) {
  fetch_commands(endpoint, lock);
  // Sends go first, and so overtake the writes that were posted before them.
  return std::min({send_letters(endpoint), land_sends(endpoint, lock), move_transfers(endpoint, lock), check_offers(endpoint),
                   report_failures(endpoint), land_due(endpoint, lock)});
}

bool has_work(const Endpoint &endpoint) {
  return endpoint.rung || endpoint.started || endpoint.transfer || !endpoint.transfers.empty() || !endpoint.letters.empty() ||
         !endpoint.failing.empty() || !endpoint.landings.empty();
}

} // namespace cxi
