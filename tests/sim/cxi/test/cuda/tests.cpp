// CUDA memory, on a real GPU or on driver.cpp.
#include "../client.hpp"

#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <thread>
#include <unistd.h>

namespace {

constexpr size_t chunk = 2 * mebibyte;

template <class... Arguments> void call(const char *name, Arguments... arguments) {
  void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  CHECK(function);
  expect_equal(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...), 0, name, __FILE__, __LINE__);
}

void enter_gpu() {
  void *context;
  call("cuInit", 0);
  call("cuDevicePrimaryCtxRetain", &context, 0);
  call("cuCtxPushCurrent_v2", context);
}

char *ordinary(size_t length) {
  char *memory;
  enter_gpu();
  call("cuMemAlloc_v2", &memory, length);
  return memory;
}

char *mapped(size_t length) {
  // CUmemAllocationProp for pinned memory on GPU 0 that is fit for RDMA, and CUmemAccessDesc for reading and writing it.
  struct {
    int type = 1, handle_types = 0, location[2] = {1, 0};
    void *windows = nullptr;
    uint8_t compression = 0, rdma = 1, rest[6] = {};
  } properties;
  const int access[] = {1, 0, 3};
  char *memory;
  enter_gpu();
  call("cuMemAddressReserve", &memory, length, 0ul, nullptr, 0ul);
  for (size_t offset = 0; offset < length; offset += chunk) {
    uint64_t handle = 0;
    call("cuMemCreate", &handle, chunk, &properties, 0ul);
    call("cuMemMap", memory + offset, chunk, 0ul, handle, 0ul);
  }
  call("cuMemSetAccess", memory, length, access, 1ul);
  return memory;
}

void copy(void *to, const void *from, size_t length) {
  call("cuMemcpyAsync", to, from, length, nullptr);
  call("cuStreamSynchronize", nullptr);
}

void expect_pattern(const char *memory, size_t length) {
  char *result = pages(length);
  copy(result, memory, length);
  OK(memcmp(result, patterned(length), length));
}

void write_and_read_back(char *(*allocate)(size_t), Target target) {
  Client client;
  char *source = allocate(chunk) + page, *back = allocate(chunk), *on_host = pages(mebibyte);
  copy(source, patterned(mebibyte), mebibyte);
  OK(client.written(source, mebibyte, target, page));
  OK(client.read(back, mebibyte, target, page));
  OK(client.read(on_host, mebibyte, target, page));
  CHECK(!client.next().err && !client.next().err);
  expect_pattern(back, mebibyte);
  OK(memcmp(on_host, patterned(mebibyte), mebibyte));
}

// The target's own thread does nothing once it has registered.
void between_processes(char *(*allocate)(size_t)) {
  Target &target = shared<Target>();
  spawn([&] { target = (new Client({.nic = 1}))->expose(allocate(chunk) + page, chunk - page); });
  write_and_read_back(allocate, target);
}

void within_a_process(char *(*allocate)(size_t)) {
  char *memory = allocate(chunk);
  write_and_read_back(allocate, (new Client({.nic = 1}))->expose(memory + page, chunk - page));
  expect_pattern(memory + 2 * page, mebibyte);
}

TEST(cuda_ordinary_memory_moves_between_processes) { between_processes(ordinary); }
TEST(cuda_vmm_memory_moves_between_processes) { between_processes(mapped); }
TEST(cuda_ordinary_memory_moves_within_a_process) { within_a_process(ordinary); }
TEST(cuda_vmm_memory_moves_within_a_process) { within_a_process(mapped); }

TEST(cuda_messages_and_unflushed_writes_move) {
  for (bool rnr : {false, true}) {
    Client client({.rnr = rnr});
    char *source = ordinary(page), *into = ordinary(page), *memory = ordinary(page), *result = pages(page);
    copy(source, patterned(page), page);
    OK(client.receive(into, page));
    OK(client.send(source, page, client.name()));
    OK(client.write(source, page, client.expose(memory, page), 0, 0));
    for (int operation = 0; operation < 3; operation++) OK(client.next().err);
    expect_pattern(into, page);
    CHECK(eventually([&] { return copy(result, memory, page), !memcmp(result, patterned(page), page); }));
  }
}

TEST(cuda_memory_is_mapped_by_whole_allocations_and_cached_until_freed) {
  Client client;
  fid_mr *mr;
  char *memory = ordinary(2 * chunk);
  EQUAL(Client({.caps = FI_MSG | FI_RMA}).try_register(memory, page, any_access, &mr), -FI_EFAULT);
  client.expose(memory + page, page);
  client.expose(memory + chunk, page);
  EQUAL(sim_cxi_own_figure("gpu_bytes_mapped"), 2 * chunk);
  call("cuMemFree_v2", memory);
  client.expose(ordinary(2 * chunk), page);
  EQUAL(sim_cxi_own_figure("gpu_bytes_mapped"), 4 * chunk);
}

TEST(cuda_a_range_over_two_vmm_chunks_is_refused) {
  fid_mr *mr;
  EQUAL(Client().try_register(mapped(2 * chunk), 2 * chunk, any_access, &mr), -FI_EFAULT);
}

TEST(cuda_a_thread_without_a_context_cannot_register) {
  Client client;
  char *memory = ordinary(chunk);
  fid_mr *mr;
  std::jthread([&] { EQUAL(client.try_register(memory, page, any_access, &mr), -FI_EIO); });
}

TEST(cuda_a_read_from_a_dead_process_fails) {
  setenv("SIM_CXI_ERROR_DELAY_MS", "1", 1);
  Target &target = shared<Target>();
  pid_t pid = spawn([&] { target = (new Client({.nic = 1}))->expose(ordinary(chunk), chunk); });
  Client client;
  suspend(pid);
  OK(client.read(pages(chunk), chunk, target));
  sleep_ms(50);
  kill_child(pid);
  CHECK(client.next().err);
}

CAUGHT(8, cuda_the_inside_of_an_allocation_with_the_cache_off) {
  setenv("FI_MR_CUDA_CACHE_MONITOR_ENABLED", "0", 1);
  int has_dmabufs;
  char *memory = ordinary(chunk);
  call("cuDeviceGetAttribute", &has_dmabufs, 124, 0);
  if (!has_dmabufs) skip("this GPU's driver exports no dma-bufs");
  Client().expose(memory + page, page);
}

CAUGHT(10, cuda_a_buffer_freed_early) {
  Client client;
  char *buffer = ordinary(chunk);
  OK(client.read(buffer, page, client.expose(pages(page), page)));
  call("cuMemFree_v2", buffer);
  client.next();
}

} // namespace
