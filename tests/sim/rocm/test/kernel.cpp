// Kernels really run, and their memory accesses are checked.
#include "check.h"

static void run_squares(char *out, unsigned count) {
  hipFunction_t function = compile_kernel(R"(extern "C" __global__ void squares(char *out) { out[threadIdx.x] = threadIdx.x * threadIdx.x; })", "squares");
  void *arguments[] = {&out};
  OK(hipModuleLaunchKernel(function, 1, 1, 1, count, 1, 1, 0, nullptr, arguments, nullptr));
  OK(hipDeviceSynchronize());
}

TEST(a_kernel_computes, 6) {
  char *device = device_memory(4), found[4];
  run_squares(device, 4);
  OK(hipMemcpy(found, device, 4, hipMemcpyDeviceToHost));
  CHECK(!memcmp(found, "\0\1\4\11", 4));
}

DEATH_TEST(a_kernel_faults_one_byte_past_the_end, 6, SIGABRT, "memory access fault") { run_squares(device_memory(4), 5); }

DEATH_TEST(a_kernel_faults_without_peer_access, 6, SIGABRT, "without peer access") {
  char *device = device_memory(4);
  OK(hipSetDevice(1));
  run_squares(device, 4);
}

DEATH_TEST(a_kernel_leaves_the_cpu_no_way_in, 6, SIGSEGV, "ran") {
  char *device = device_memory(4);
  run_squares(device, 4);
  fputs("ran", stderr);
  *(volatile char *)device = 1;
}
