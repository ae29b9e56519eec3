#include "hip/call.h"

#include <algorithm>

extern "C" int hsa_init();

namespace sim::hip {
namespace {

std::atomic<bool> capture_under_way;

struct ErrorText {
  hipError_t error;
  const char *name;
  const char *description;
};

#define ERROR_TEXT(error, description) {error, #error, description}
constexpr ErrorText kErrorTexts[] = {
    ERROR_TEXT(hipSuccess, "no error"),
    ERROR_TEXT(hipErrorInvalidValue, "invalid argument"),
    ERROR_TEXT(hipErrorOutOfMemory, "out of memory"),
    ERROR_TEXT(hipErrorInvalidConfiguration, "invalid configuration argument"),
    ERROR_TEXT(hipErrorInvalidMemcpyDirection, "invalid copy direction for memcpy"),
    ERROR_TEXT(hipErrorNoDevice, "no ROCm-capable device is detected"),
    ERROR_TEXT(hipErrorInvalidDevice, "invalid device ordinal"),
    ERROR_TEXT(hipErrorInvalidImage, "device kernel image is invalid"),
    ERROR_TEXT(hipErrorInvalidContext, "invalid device context"),
    ERROR_TEXT(hipErrorInvalidHandle, "invalid resource handle"),
    ERROR_TEXT(hipErrorNotFound, "named symbol not found"),
    ERROR_TEXT(hipErrorNotReady, "device not ready"),
    ERROR_TEXT(hipErrorIllegalAddress, "an illegal memory access was encountered"),
    ERROR_TEXT(hipErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
    ERROR_TEXT(hipErrorPeerAccessNotEnabled, "peer access has not been enabled"),
    ERROR_TEXT(hipErrorContextIsDestroyed, "context is destroyed"),
    ERROR_TEXT(hipErrorHostMemoryAlreadyRegistered, "part or all of the requested memory range is already mapped"),
    ERROR_TEXT(hipErrorHostMemoryNotRegistered, "pointer does not correspond to a registered memory region"),
    ERROR_TEXT(hipErrorLaunchFailure, "unspecified launch failure"),
    ERROR_TEXT(hipErrorNotSupported, "operation not supported"),
    ERROR_TEXT(hipErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
};
constexpr ErrorText kUnknownError = ERROR_TEXT(hipErrorUnknown, "unknown error");
#undef ERROR_TEXT

const ErrorText &text_of(hipError_t error) {
  for (const ErrorText &text : kErrorTexts)
    if (text.error == error) return text;
  return kUnknownError;
}

} // namespace

ThreadState &this_thread() {
  thread_local ThreadState state;
  return state;
}

void set_capturing(bool capturing) { capture_under_way = capturing; }

std::optional<Gpu> gpu_of(int device) {
  const auto &gpus = machine().hip_gpus;
  if (device < 0 || size_t(device) >= gpus.size()) return {};
  return gpus[device];
}

int device_of(Gpu gpu) {
  const auto &gpus = machine().hip_gpus;
  return std::find(gpus.begin(), gpus.end(), gpu) - gpus.begin();
}

std::optional<hipError_t> refusal(const char *function, Capture capture) {
  static Counter &calls = counter("hip_calls");
  static const bool has_hsa = hsa_init() == 0;
  calls++;
  if (!has_hsa) return hipErrorNoDevice;
  if (this_thread().in_host_function) fault("%s was called from a stream's host function", function);
  if (auto error = injected_failure(function)) return hipError_t(*error);
  if (machine().hip_gpus.empty() && !std::string_view(function).ends_with("GetVersion")) return hipErrorNoDevice;
  if (capture == kBreaksCapture && capture_under_way && this_thread().capture_mode == hipStreamCaptureModeGlobal) {
    counter("captures_invalidated")++;
    return hipErrorStreamCaptureUnsupported;
  }
  return {};
}

hipError_t record_result(hipError_t result) {
  bool failed = result != hipSuccess && result != hipErrorNotReady;
  if (failed || machine().version < 7) this_thread().last_error = result;
  return result;
}

} // namespace sim::hip

using namespace sim;
using namespace sim::hip;

hipError_t hipGetLastError() {
  counter(__func__)++;
  hipError_t error = this_thread().last_error;
  this_thread().last_error = hipSuccess;
  return error;
}

hipError_t hipPeekAtLastError() {
  counter(__func__)++;
  return this_thread().last_error;
}

const char *hipGetErrorName(hipError_t error) {
  counter(__func__)++;
  return text_of(error).name;
}

const char *hipGetErrorString(hipError_t error) {
  counter(__func__)++;
  return text_of(error).description;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  return call(__func__, [&] {
    if (!mode || *mode < hipStreamCaptureModeGlobal || *mode > hipStreamCaptureModeRelaxed) return hipErrorInvalidValue;
    std::swap(*mode, this_thread().capture_mode);
    return hipSuccess;
  });
}
