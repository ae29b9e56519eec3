/* The controls of the simulated ROCm, exported by its libamdhip64.so. Each acts on the whole
 * process. Devices are HIP ordinals. */
#ifndef SIM_ROCM_H
#define SIM_ROCM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The value of one of these; any other name aborts.
 *   hip..., hsa_...        calls of the function of that name, failed ones included
 *   hip_calls              calls of any HIP function that sim_rocm_fail_call(NULL, ...) can fail
 *   hip_bytes, hsa_bytes   bytes that finished copies have moved
 *   captures_invalidated   calls that broke the capture of sim_rocm_set_capturing
 *   lost_imports           imported VMM handles whose memory HIP will never free
 *   live_allocations (device, pinned, managed), live_registrations, live_handles,
 *   live_reservations, live_mappings, live_streams, live_events, live_modules, live_dmabufs,
 *   live_dma_maps, live_programs (hiprtc), live_aliases (HSA's VMM handles and interop maps),
 *   live_imports (opened IPC handles), and live for their sum */
uint64_t sim_rocm_counter(const char *name);

/* The nth call from now (1 is the next) of the HIP, hiprtc or HSA function `name` does nothing and
 * returns `error`, once. NULL stands for every function of libamdhip64 except those that report
 * errors. An nth of 0 disarms. An error of 0 fakes a success, which the real hipMemMap can do. */
void sim_rocm_fail_call(const char *name, uint64_t nth, int error);
/* Whether the failure that was armed last has fired, and in which function (NULL if it has not).
 * Disarming keeps the answer. */
int sim_rocm_fail_fired(void);
const char *sim_rocm_failed_call(void);

/* Calls of the function `name` wait at their start, until another function or NULL is named. */
void sim_rocm_hold_call(const char *name);

/* While held, no created stream, present or future, starts any work. Null streams still do. */
void sim_rocm_hold_streams(int held);
/* The same for one hipStream_t. NULL is the current device's null stream. */
void sim_rocm_hold_stream(void *stream, int held);

/* Whether two devices can reach each other's memory. At first all can. */
void sim_rocm_set_peer_reachable(int device, int peer, int reachable);
/* Whether the devices support virtual memory management. From ROCm 6 on they do at first. */
void sim_rocm_set_vmm_supported(int supported);
/* Acts as if another thread were capturing a graph in global mode: calls that allocate, free,
 * synchronize or query then fail, unless hipThreadExchangeStreamCaptureMode exempts the caller. */
void sim_rocm_set_capturing(int capturing);

/* Acts as if a created stream were being captured: what is queued on it meanwhile never runs. */
void sim_rocm_set_stream_capturing(void *stream, int capturing);

/* Acts as if another client of HSA, such as OpenMP offload, had made this allocation. */
void sim_rocm_disown(const void *address);

/* What a NIC sees: a CPU-accessible alias of the pages that are now behind a range inside one
 * allocation or one VMM chunk, or NULL for any other range. The alias keeps those same pages
 * through unmap, remap and free, until sim_rocm_dma_unmap is given the same alias and length. */
void *sim_rocm_dma_map(const void *address, size_t length);
void sim_rocm_dma_unmap(void *alias, size_t length);

#ifdef __cplusplus
}
#endif

#endif
