/* As much of libcuda as holding a stream takes. See flush.rs. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { NOT_SUPPORTED = 801, WAIT_FLUSH = 1 << 30 };

static const struct {
  int ordering, can_flush, options;
} gpus[] = {
    {100, 1, 3}, /* It orders a NIC's writes by itself. */
    {0, 1, 3},   /* A stream can flush them. */
    {0, 0, 1},   /* Only the host can. */
    {0, 0, 0},   /* No NIC writes to it. */
};

/* The awaited word, the flushes by a stream, and those by the host while the stream was held. */
static volatile uint64_t seen[3];
static _Thread_local uintptr_t current;

volatile uint64_t *record(void) { return seen; }

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
  *value = attribute == 118 ? gpus[gpu].ordering : attribute == 98 ? gpus[gpu].can_flush : attribute == 117 ? gpus[gpu].options : 0;
  return 0;
}

int cuStreamWaitValue64_v2(void *stream, uint64_t word, uint64_t value, unsigned flags) {
  if ((flags & WAIT_FLUSH) && !gpus[current - 1].can_flush) return NOT_SUPPORTED;
  seen[0] = word;
  seen[1] += flags == WAIT_FLUSH;
  return 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  if (!current || !(gpus[current - 1].options & 1)) return NOT_SUPPORTED;
  seen[2] += *(volatile uint64_t *)seen[0] == 0;
  return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { return *count = sizeof gpus / sizeof *gpus, 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = ordinal, 0; }
int cuDeviceGetPCIBusId(char *text, int size, int gpu) { return snprintf(text, size, "0000:%02x:00.0", gpu), 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int gpu) { return *context = gpu + 1, 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { return current = context, 0; }
int cuCtxPopCurrent_v2(uintptr_t *context) { return *context = current, current = 0, 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) { return *stream = &current, 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return *address = malloc(size), 0; }
int cuMemHostGetDevicePointer_v2(void **on_device, void *on_host, unsigned flags) { return *on_device = on_host, 0; }
