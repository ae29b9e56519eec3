// Bytes that land after a close, and what stops them.
#include "client.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unistd.h>

namespace {

// A slow write of 1 MiB, and its target.
struct SlowWrite {
  char *source = patterned(mebibyte), *memory = pages(mebibyte);
  Client owner;
  // It keeps the VNI in use after the owner has closed.
  Client neighbour{{.nic = 1}};
  fid_mr *mr = owner.enabled_mr(memory, mebibyte);
  Target target{owner.name(), fi_mr_key(mr)};

  explicit SlowWrite(bool optimized = false) : owner({.nic = 1, .optimized_keys = optimized}) {}
  void begin(Client &writer) {
    OK(sim_cxi_set_rate(getpid(), 0, 100'000));
    OK(writer.write(source, mebibyte, target));
    CHECK(eventually([&] { return memory[0]; }));
  }
  // Returns once the NIC has found the link dead.
  void cut(Client &writer) {
    OK(sim_cxi_set_link(getpid(), 0, 0));
    OK(writer.write(source, 1, {neighbour.name(), 0}));
    sleep_ms(200);
  }
  size_t landed() { return mebibyte - std::count(memory, memory + mebibyte, 0); }
  void close_and_reuse() {
    OK(fi_close(&mr->fid));
    memset(memory, 0, mebibyte);
  }
};

void set_retry_period() { setenv("SIM_CXI_ERROR_DELAY_MS", "2000", 1); }

TEST(late_a_write_that_has_begun_finishes_after_its_mr_closes) {
  SlowWrite write;
  Client writer;
  write.begin(writer);
  OK(fi_close(&write.mr->fid));
  sleep_ms(50);
  OK(sim_cxi_set_rate(getpid(), 0, 0));
  OK(writer.next().err);
  EQUAL(write.landed(), mebibyte);
  EQUAL(writer.written(write.source, page, write.target), FI_EIO);
}

void expect_cancelled(SlowWrite &write, Client &writer) {
  memset(write.memory, 0, mebibyte);
  fi_cq_err_entry entry = writer.next();
  EQUAL(entry.err, FI_EIO);
  CHECK(entry.prov_errno == 26 || entry.prov_errno == 29);
  EQUAL(write.landed(), 0);
}

TEST(late_closing_the_targets_endpoint_cancels_it) {
  SlowWrite write;
  Client writer;
  write.begin(writer);
  OK(fi_close(&write.mr->fid));
  OK(fi_close(&write.owner.endpoint->fid));
  expect_cancelled(write, writer);
}

TEST(late_closing_an_optimized_mr_cancels_it) {
  SlowWrite write(true);
  Client writer;
  write.begin(writer);
  OK(fi_close(&write.mr->fid));
  expect_cancelled(write, writer);
}

size_t landed_after_the_link_returns(bool has_begun, bool closes_endpoint) {
  set_retry_period();
  SlowWrite write;
  Client writer;
  if (has_begun) write.begin(writer);
  write.cut(writer);
  if (!has_begun) OK(writer.write(write.source, mebibyte, write.target));
  CHECK(writer.stays_quiet());
  write.close_and_reuse();
  if (closes_endpoint) OK(fi_close(&write.owner.endpoint->fid));
  sleep_ms(300);
  OK(sim_cxi_set_link(getpid(), 0, 1));
  CHECK(is_link_error(writer.next()));
  return write.landed();
}

TEST(late_a_retry_lands_after_the_mr_has_closed) { EQUAL(landed_after_the_link_returns(true, false), 2048); }
TEST(late_no_retry_lands_after_the_endpoint_has_closed) { EQUAL(landed_after_the_link_returns(true, true), 0); }
TEST(late_a_first_packet_needs_an_open_mr) { EQUAL(landed_after_the_link_returns(false, false), 0); }

void retry_without_the_writer(void (*stop)(pid_t)) {
  set_retry_period();
  SlowWrite write;
  pid_t pid = spawn([&] {
    auto *writer = new Client;
    write.begin(*writer);
    OK(sim_cxi_set_link(getpid(), 0, 0));
    sleep_ms(200);
  });
  stop(pid);
  write.close_and_reuse();
  OK(sim_cxi_set_link(pid, 0, 1));
  CHECK(eventually([&] { return write.landed() == 2048; }));
}

TEST(late_retries_go_on_while_the_writer_is_suspended) { retry_without_the_writer(suspend); }
TEST(late_retries_go_on_after_the_writer_has_died) { retry_without_the_writer(kill_child); }

TEST(late_a_read_lands_after_its_endpoint_has_closed) {
  set_retry_period();
  Client reader, owner({.nic = 1});
  char *into = pages(page);
  Target target = owner.expose(patterned(page), page);
  OK(sim_cxi_set_link(getpid(), 1, 0));
  OK(reader.read(into, page, target));
  OK(fi_close(&reader.endpoint->fid));
  EQUAL(into[0], 0);
  OK(sim_cxi_set_link(getpid(), 1, 1));
  CHECK(eventually([&] { return into[0]; }));
}

} // namespace
