// The thread that copies a process's CUDA memory for its peers, and how they ask it to.
#include "cuda.hpp"

#include <mutex>

namespace cxi::cuda {
namespace {

constexpr Time death_check_period = 20 * millisecond;

std::mutex &serving = *new std::mutex;

CudaRequest::State serve(CudaRequest &request) {
  std::lock_guard lock(serving);
  const Region &region = *reinterpret_cast<const Region *>(reinterpret_cast<char *>(&run()) + request.region);
  if (region.ticket != request.ticket) return CudaRequest::revoked;
  void *address = reinterpret_cast<void *>(request.address);
  bool copied = request.write ? copy(address, request.bytes, request.length) : copy(request.bytes, address, request.length);
  return copied ? CudaRequest::done : CudaRequest::bad_address;
}

void *run_service(void *) {
  pthread_setname_np(pthread_self(), "sim-cxi-cuda");
  for (;;) {
    uint32_t doorbell = self().cuda_doorbell;
    for (uint64_t index = 0; index < run().processes_used; index++) {
      CudaRequest &request = run().cuda_requests[index];
      if (request.state != CudaRequest::asked || &holder(request.ticket) != &self()) continue;
      request.state = serve(request);
      futex_wake(request.state);
    }
    futex_wait(self().cuda_doorbell, doorbell, never);
  }
}

} // namespace

void start_service() {
  [[maybe_unused]] static pthread_t thread = start_thread(run_service);
}

CudaRequest::State ask(CudaRequest &request, Ticket endpoint) {
  request.state = CudaRequest::asked;
  holder(endpoint).cuda_doorbell++;
  futex_wake(holder(endpoint).cuda_doorbell);
  while (request.state == CudaRequest::asked && held(endpoint)) futex_wait(request.state, CudaRequest::asked, now() + death_check_period);
  return CudaRequest::State(request.state.exchange(CudaRequest::idle));
}

void await_service() { std::lock_guard lock(serving); }

} // namespace cxi::cuda
