// A client that keeps every rule, unless a test makes it do otherwise.
#pragma once

#include "../sim_cxi.h"
#include "harness.hpp"

#include <deque>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

constexpr uint64_t remote_access = FI_REMOTE_READ | FI_REMOTE_WRITE, any_access = remote_access | FI_READ | FI_WRITE;
constexpr size_t page = 4096, mebibyte = 1 << 20;

struct Options {
  unsigned nic = 0;
  uint64_t caps = FI_MSG | FI_RMA | FI_HMEM;
  uint64_t order = 0;
  fi_threading threading = FI_THREAD_DOMAIN;
  size_t tx_size = 0, cq_size = 0;
  uint32_t traffic_class = 0;
  uint16_t vni = 0;
  bool client_keys = false, cached_keys = false, optimized_keys = false, hybrid = false, enable = true, rnr = false;
};

fi_info *new_hints(const Options &options = {});
int get_info(const fi_info *hints, fi_info **info);

// Memory that a peer can reach.
struct Target {
  uint64_t name, key;
};

struct Client {
  fi_info *info;
  fid_fabric *fabric;
  fid_domain *domain;
  fid_av *av;
  fid_cq *cq;
  fid_ep *endpoint;
  std::deque<fi_cq_err_entry> completed;

  explicit Client(const Options &options = {});
  uint64_t name();
  fi_addr_t address(uint64_t name);

  int try_register(const void *buffer, size_t length, uint64_t access, fid_mr **mr, uint64_t key = 0);
  fid_mr *enabled_mr(const void *buffer, size_t length, uint64_t access = any_access, uint64_t key = 0);
  Target expose(const void *buffer, size_t length, uint64_t access = any_access);

  // These three try again after -FI_EAGAIN. The context of each is its buffer.
  ssize_t write(const void *buffer, size_t length, Target to, uint64_t offset = 0, uint64_t flags = FI_DELIVERY_COMPLETE,
                void *descriptor = nullptr);
  ssize_t read(void *buffer, size_t length, Target from, uint64_t offset = 0);
  ssize_t send(const void *buffer, size_t length, uint64_t to);
  ssize_t retry(const std::function<ssize_t()> &post);
  ssize_t receive(void *buffer, size_t length, uint64_t flags = 0);

  ssize_t send_tagged(const void *buffer, size_t length, uint64_t to, uint64_t tag, void *descriptor = nullptr, uint64_t flags = 0);
  ssize_t receive_tagged(void *buffer, size_t length, uint64_t tag, uint64_t ignore = 0, void *descriptor = nullptr);
  int set_retry_time(uint64_t microseconds);
  int try_wait();
  bool fires(int milliseconds);

  bool poll();
  fi_cq_err_entry next();
  bool stays_quiet();
  // The error, or 0, of one whole write.
  int written(const void *buffer, size_t length, Target to, uint64_t offset = 0);
};

struct Peer {
  pid_t pid;
  Target target;
};

// A process that exposes `buffer`, made by pages(), and never polls.
Peer spawn_peer(char *buffer, size_t length, const Options &options = {}, const std::function<void()> &prepare = [] {});

sim_cxi_counters counters(int pid, int nic);
// Whether the error is one that a dead link gives.
bool is_link_error(const fi_cq_err_entry &entry);
void suspend(pid_t child);
char *patterned(size_t length);

char *gpu_memory(size_t length);
void gpu_free(void *memory);
char *vmm_memory(size_t length);
void gpu_copy(void *to, const void *from, size_t length);
