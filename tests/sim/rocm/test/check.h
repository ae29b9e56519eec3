// The tests' frame. They include ROCm's own headers, which holds the simulator to the real interface.
#pragma once

#include <hip/hip_runtime_api.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "rtc/api.h"
#include "sim_rocm.h"

#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == 0)

[[noreturn]] inline void fail(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
  _exit(1);
}

struct Test {
  const char *name;
  void (*body)();
  int first_release;
  // A test with a signal must die of it, after saying these words.
  int signal;
  const char *last_words;
};

inline std::vector<Test> tests;

#define DEFINE_TEST(name, ...)                                                                     \
  static void name();                                                                              \
  static const Test &name##_entry = tests.emplace_back(Test{#name, name, __VA_ARGS__});            \
  static void name()
#define TEST(name, first_release) DEFINE_TEST(name, first_release, 0, "")
#define DEATH_TEST(name, first_release, signal, last_words) DEFINE_TEST(name, first_release, signal, last_words)

inline int release() { return atoi(getenv("SIM_ROCM_VERSION")); }

constexpr size_t kPage = 4096;

inline char *device_memory(size_t size) {
  void *pointer;
  OK(hipMalloc(&pointer, size));
  return static_cast<char *>(pointer);
}

inline char *pinned_memory(size_t size) {
  void *pointer;
  OK(hipHostMalloc(&pointer, size, hipHostMallocCoherent));
  return static_cast<char *>(memset(pointer, 0, size));
}

inline hipFunction_t compile_kernel(const char *source, const char *name) {
  hiprtcProgram program;
  OK(hiprtcCreateProgram(&program, source, "", 0, nullptr, nullptr));
  OK(hiprtcCompileProgram(program, 0, nullptr));
  size_t size;
  OK(hiprtcGetCodeSize(program, &size));
  std::vector<char> code(size);
  OK(hiprtcGetCode(program, code.data()));
  hipModule_t module;
  hipFunction_t function;
  OK(hipModuleLoadData(&module, code.data()));
  OK(hipModuleGetFunction(&function, module, name));
  return function;
}

inline hipMemGenericAllocationHandle_t new_handle(size_t size) {
  hipMemAllocationProp properties = {};
  properties.type = hipMemAllocationTypePinned;
  properties.location = {hipMemLocationTypeDevice, 0};
  hipMemGenericAllocationHandle_t handle;
  OK(hipMemCreate(&handle, size, &properties, 0));
  return handle;
}

inline char *reserve(size_t size, void *hint = nullptr) {
  void *pointer;
  OK(hipMemAddressReserve(&pointer, size, 0, hint, 0));
  return static_cast<char *>(pointer);
}

inline hipError_t grant(void *pointer, size_t size, hipMemAccessFlags flags = hipMemAccessFlagsProtReadWrite) {
  hipMemAccessDesc access = {{hipMemLocationTypeDevice, 0}, flags};
  return hipMemSetAccess(pointer, size, &access, 1);
}

// A reservation that is full of chunks, with access for device 0.
inline char *vmm_memory(size_t chunks, size_t chunk_size = kPage, void *hint = nullptr) {
  char *base = reserve(chunks * chunk_size, hint);
  for (size_t at = 0; at < chunks; at++) OK(hipMemMap(base + at * chunk_size, chunk_size, 0, new_handle(chunk_size), 0));
  OK(grant(base, chunks * chunk_size));
  return base;
}
