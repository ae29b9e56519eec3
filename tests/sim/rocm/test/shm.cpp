// Real libfabric's shm provider moves simulated memory between two processes, with its ROCr code.
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "check.h"

namespace {

enum class Where { Host, Device, Vmm };

constexpr size_t kRegionSize = 2 << 20, kOffset = 13;
constexpr size_t kLengths[] = {1, 4097, (1 << 20) + 3};

struct Card {
  char name[256];
  uint64_t key, address;
};

std::vector<char> pattern(int seed) {
  std::vector<char> bytes(kRegionSize);
  for (size_t at = 0; at < bytes.size(); at++) bytes[at] = at % 251 + seed;
  return bytes;
}

// One process's endpoint and registered memory.
struct Side {
  Side(Where where, int gpu) {
    fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_RMA | FI_MSG | FI_HMEM;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup("shm");
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    OK(fi_getinfo(FI_VERSION(1, 18), nullptr, nullptr, 0, hints, &info));
    fid_fabric *fabric;
    fid_domain *domain;
    fi_cq_attr cq_attributes = {};
    fi_av_attr av_attributes = {};
    OK(fi_fabric(info->fabric_attr, &fabric, nullptr));
    OK(fi_domain(fabric, info, &domain, nullptr));
    OK(fi_cq_open(domain, &cq_attributes, &cq, nullptr));
    OK(fi_av_open(domain, &av_attributes, &av, nullptr));
    OK(fi_endpoint(domain, info, &endpoint, nullptr));
    OK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(endpoint, &av->fid, 0));
    OK(fi_enable(endpoint));

    if (where == Where::Device) OK(hipSetDevice(gpu));
    memory = where == Where::Host ? new char[kRegionSize] : where == Where::Vmm ? vmm_memory(1, kRegionSize) : device_memory(kRegionSize);
    iovec range = {memory, kRegionSize};
    fi_mr_attr attributes = {};
    attributes.mr_iov = &range;
    attributes.iov_count = 1;
    attributes.access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    attributes.iface = where == Where::Host ? FI_HMEM_SYSTEM : FI_HMEM_ROCR;
    OK(fi_mr_regattr(domain, &attributes, 0, &region));
  }

  // Closing removes the endpoint's file from /dev/shm.
  ~Side() { fi_close(&endpoint->fid); }

  void meet(int socket) {
    Card own = {{}, fi_mr_key(region), reinterpret_cast<uint64_t>(memory)};
    size_t size = sizeof own.name;
    OK(fi_getname(&endpoint->fid, own.name, &size));
    CHECK(write(socket, &own, sizeof own) == sizeof own && read(socket, &card, sizeof card) == sizeof card);
    CHECK(fi_av_insert(av, card.name, 1, &peer, 0, nullptr) == 1);
  }

  bool poll_once() {
    fi_cq_entry entry;
    ssize_t count = fi_cq_read(cq, &entry, 1);
    CHECK(count == 1 || count == -FI_EAGAIN);
    if (count != 1) usleep(50);
    return count == 1;
  }

  // The test's alarm bounds these loops.
  template <class Operation> void transfer(Operation operation, size_t local, size_t remote, size_t length) {
    ssize_t status;
    while ((status = operation(endpoint, memory + local, length, fi_mr_desc(region), peer, card.address + remote, card.key, this)) == -FI_EAGAIN)
      poll_once();
    OK(status);
    while (!poll_once()) {}
  }

  void fill(const std::vector<char> &bytes) { OK(hipMemcpy(memory, bytes.data(), kRegionSize, hipMemcpyDefault)); }

  bool holds(const std::vector<char> &expected) {
    std::vector<char> found(kRegionSize);
    OK(hipMemcpy(found.data(), memory, kRegionSize, hipMemcpyDefault));
    return found == expected;
  }

  fid_cq *cq;
  fid_av *av;
  fid_ep *endpoint;
  fid_mr *region;
  char *memory;
  Card card;
  fi_addr_t peer;
};

// The initiator writes its start into the target at an odd offset, and reads the target's end into its own.
void run_side(bool initiates, Where where, int socket, size_t length) {
  Side side(where, initiates ? 2 : 5);
  std::vector<char> expected = pattern(initiates), theirs = pattern(!initiates);
  side.fill(expected);
  side.meet(socket);
  size_t tail = kRegionSize - length / 2 - 1;
  if (initiates) {
    side.transfer(fi_write, 0, kOffset, length);
    side.transfer(fi_read, tail, tail, kRegionSize - tail);
    CHECK(write(socket, "", 1) == 1);
    std::copy(theirs.begin() + tail, theirs.end(), expected.begin() + tail);
  } else {
    for (pollfd done = {socket, POLLIN, 0}; poll(&done, 1, 0) == 0;) side.poll_once();
    std::copy_n(theirs.begin(), length, expected.begin() + kOffset);
  }
  CHECK(side.holds(expected));
  uint64_t by_rocr = sim_rocm_counter("hsa_bytes");
  CHECK(by_rocr == (where == Where::Host ? 0 : length + kRegionSize - tail));
}

void exchange(Where initiator, Where target) {
  for (size_t length : kLengths) {
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    for (bool initiates : {false, true}) {
      if (fork() != 0) continue;
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      run_side(initiates, initiates ? initiator : target, sockets[initiates], length);
      _exit(0);
    }
    for (int socket : sockets) {
      int status;
      close(socket);
      CHECK(wait(&status) > 0 && status == 0);
    }
  }
}

} // namespace

TEST(shm_moves_device_to_device, 6) { exchange(Where::Device, Where::Device); }
TEST(shm_moves_host_to_device, 6) { exchange(Where::Host, Where::Device); }
TEST(shm_moves_device_to_host, 6) { exchange(Where::Device, Where::Host); }
TEST(shm_moves_a_vmm_chunk, 7) { exchange(Where::Vmm, Where::Vmm); }
