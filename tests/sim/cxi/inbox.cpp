#include "inbox.hpp"

#include "memory.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <sys/mman.h>
#include <sys/shm.h>
#include <vector>

namespace cxi {
namespace {

constexpr unsigned inbox_size = 32768;
constexpr uint64_t written = UINT64_MAX;

struct Letter {
  Envelope envelope;
  char payload[eager_capacity];
};

struct Inbox {
  Word sequence, used;
  Word ready[inbox_size / 64]; // a bit for each letter
  Word writers[inbox_size];
  Letter letters[inbox_size];
};

Inbox *inbox_of(const Process &process) {
  static struct {
    uint64_t segment;
    Inbox *inbox;
  } attached[process_count];
  auto &known = attached[&process - run().processes];
  uint64_t segment = process.inbox;
  if (segment == known.segment) return known.inbox;
  if (known.inbox) shmdt(known.inbox);
  void *memory = segment ? shmat(int(segment - 1), nullptr, 0) : MAP_FAILED;
  if (memory != MAP_FAILED) madvise(memory, sizeof(Inbox), MADV_DONTDUMP);
  known = {segment, memory == MAP_FAILED ? nullptr : static_cast<Inbox *>(memory)};
  return known.inbox;
}

bool claim_letter(Inbox &inbox, Ticket sender, unsigned &index) {
  for (unsigned word = 0; word < inbox_size / 64; word++) {
    for (uint64_t candidates = ~inbox.ready[word]; candidates; candidates &= candidates - 1) {
      index = 64 * word + __builtin_ctzll(candidates);
      uint64_t writer = inbox.writers[index];
      if (writer != written && !held(writer) && inbox.writers[index].compare_exchange_strong(writer, sender)) return true;
    }
  }
  return false;
}

} // namespace

void open_inbox() {
  if (self().inbox) return;
  int id = shmget(IPC_PRIVATE, sizeof(Inbox), IPC_CREAT | SHM_NORESERVE | 0600);
  self().inbox = id + 1;
  if (!inbox_of(self())) fatal("cannot make an inbox in shared memory: %s", strerror(errno));
  // Linux lets peers attach to it for as long as anyone has it attached.
  shmctl(id, IPC_RMID, nullptr);
}

bool put_letter(Envelope envelope, const char *payload) {
  Process &peer = holder(envelope.to);
  Inbox *inbox = inbox_of(peer);
  unsigned index;
  if (!inbox || !claim_letter(*inbox, envelope.from, index)) return false;
  raise_to(inbox->used, index + 1);
  envelope.sequence = ++inbox->sequence;
  inbox->letters[index].envelope = envelope;
  if (envelope.kind == Envelope::eager) copy_local(inbox->letters[index].payload, payload, envelope.length);
  inbox->writers[index] = written;
  inbox->ready[index / 64] |= 1ull << index % 64;
  peer.has_letters = 1;
  peer.wake();
  return true;
}

void take_letters(const std::function<void(const Envelope &, const char *)> &take) {
  Inbox *inbox = self().has_letters && self().has_letters.exchange(0) ? inbox_of(self()) : nullptr;
  if (!inbox) return;
  // A later letter may have come after one that this scan has already passed, so it waits for the next.
  uint64_t newest = inbox->sequence;
  auto sequence_of = [&](unsigned index) { return inbox->letters[index].envelope.sequence; };
  std::vector<unsigned> arrived;
  for (uint64_t word = 0, used = inbox->used; 64 * word < used; word++)
    for (uint64_t ready = inbox->ready[word]; ready; ready &= ready - 1)
      if (unsigned index = 64 * word + __builtin_ctzll(ready); sequence_of(index) <= newest) arrived.push_back(index);
  std::ranges::sort(arrived, {}, sequence_of);
  for (unsigned index : arrived) {
    take(inbox->letters[index].envelope, inbox->letters[index].payload);
    inbox->ready[index / 64] &= ~(1ull << index % 64);
    inbox->writers[index] = 0;
  }
}

} // namespace cxi
