// The part of HIP's C interface that is simulated, with the values of ROCm 6 and 7.
#pragma once

#include <cstddef>
#include <cstdint>

enum hipError_t : int {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorOutOfMemory = 2,
  hipErrorInvalidConfiguration = 9,
  hipErrorInvalidMemcpyDirection = 21,
  hipErrorNoDevice = 100,
  hipErrorInvalidDevice = 101,
  hipErrorInvalidImage = 200,
  hipErrorInvalidContext = 201,
  hipErrorInvalidHandle = 400,
  hipErrorNotFound = 500,
  hipErrorNotReady = 600,
  hipErrorIllegalAddress = 700,
  hipErrorPeerAccessAlreadyEnabled = 704,
  hipErrorPeerAccessNotEnabled = 705,
  hipErrorContextIsDestroyed = 709,
  hipErrorHostMemoryAlreadyRegistered = 712,
  hipErrorHostMemoryNotRegistered = 713,
  hipErrorLaunchFailure = 719,
  hipErrorNotSupported = 801,
  hipErrorStreamCaptureUnsupported = 900,
  hipErrorUnknown = 999,
};

enum hipDeviceAttribute_t : int {
  hipDeviceAttributeCanMapHostMemory = 3,
  hipDeviceAttributeIntegrated = 16,
  hipDeviceAttributeComputeCapabilityMajor = 23,
  hipDeviceAttributeManagedMemory = 24,
  hipDeviceAttributeMaxThreadsPerBlock = 56,
  hipDeviceAttributeComputeCapabilityMinor = 61,
  hipDeviceAttributeMultiprocessorCount = 63,
  hipDeviceAttributePciBusId = 67,
  hipDeviceAttributePciDeviceId = 68,
  hipDeviceAttributePciDomainID = 69,
  hipDeviceAttributeWarpSize = 87,
  hipDeviceAttributeVirtualMemoryManagementSupported = 89,
};

enum hipMemoryType : int {
  hipMemoryTypeUnregistered = 0,
  hipMemoryTypeHost = 1,
  hipMemoryTypeDevice = 2,
  hipMemoryTypeManaged = 3,
};

enum hipMemcpyKind : int {
  hipMemcpyHostToHost = 0,
  hipMemcpyHostToDevice = 1,
  hipMemcpyDeviceToHost = 2,
  hipMemcpyDeviceToDevice = 3,
  hipMemcpyDefault = 4,
};

enum hipStreamCaptureMode : int {
  hipStreamCaptureModeGlobal = 0,
  hipStreamCaptureModeThreadLocal = 1,
  hipStreamCaptureModeRelaxed = 2,
};

enum hipStreamCaptureStatus : int { hipStreamCaptureStatusNone = 0, hipStreamCaptureStatusActive = 1 };
enum hipMemAllocationType : int { hipMemAllocationTypePinned = 1, hipMemAllocationTypeUncached = 0x40000000 };
enum hipMemAllocationHandleType : int { hipMemHandleTypeNone = 0, hipMemHandleTypePosixFileDescriptor = 1 };
enum hipMemLocationType : int { hipMemLocationTypeDevice = 1 };
enum hipMemRangeHandleType : int { hipMemRangeHandleTypeDmaBufFd = 1 };

enum hipMemAccessFlags : int {
  hipMemAccessFlagsProtNone = 0,
  hipMemAccessFlagsProtRead = 1,
  hipMemAccessFlagsProtReadWrite = 3,
};

enum hipMemAllocationGranularity_flags : int {
  hipMemAllocationGranularityMinimum = 0,
  hipMemAllocationGranularityRecommended = 1,
};

constexpr unsigned hipStreamNonBlocking = 1;
constexpr unsigned hipEventBlockingSync = 1;
constexpr unsigned hipEventDisableTiming = 2;
constexpr unsigned hipEventDisableSystemFence = 0x20000000;
constexpr unsigned hipEventReleaseToDevice = 0x40000000;
constexpr unsigned hipEventReleaseToSystem = 0x80000000;
constexpr unsigned hipHostMallocCoherent = 0x40000000;
constexpr unsigned hipHostMallocNonCoherent = 0x80000000;
constexpr unsigned hipDeviceMallocDefault = 0;
constexpr unsigned hipDeviceMallocUncached = 3;
constexpr unsigned hipMemAttachGlobal = 1;
constexpr unsigned hipMemAttachHost = 2;

struct hipPointerAttribute_t {
  hipMemoryType type;
  int device;
  void *devicePointer;
  void *hostPointer;
  int isManaged;
  unsigned allocationFlags;
};

struct hipMemLocation {
  hipMemLocationType type;
  int id;
};

struct hipMemAccessDesc {
  hipMemLocation location;
  hipMemAccessFlags flags;
};

struct hipMemAllocationProp {
  hipMemAllocationType type;
  hipMemAllocationHandleType requestedHandleType;
  hipMemLocation location;
  void *win32HandleMetaData;
  struct {
    unsigned char compressionType;
    unsigned char gpuDirectRDMACapable;
    unsigned short usage;
  } allocFlags;
};

struct hipIpcMemHandle_t {
  char reserved[64];
};

constexpr unsigned hipIpcMemLazyEnablePeerAccess = 1;

using hipStream_t = struct ihipStream_t *;
using hipEvent_t = struct ihipEvent_t *;
using hipModule_t = struct ihipModule_t *;
using hipFunction_t = struct ihipModuleSymbol_t *;
using hipMemGenericAllocationHandle_t = struct ihipMemGenericAllocationHandle *;
using hipHostFn_t = void (*)(void *user_data);

extern "C" {

hipError_t hipGetLastError();
hipError_t hipPeekAtLastError();
const char *hipGetErrorName(hipError_t error);
const char *hipGetErrorString(hipError_t error);
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode);

hipError_t hipInit(unsigned flags);
hipError_t hipRuntimeGetVersion(int *version);
hipError_t hipDriverGetVersion(int *version);
hipError_t hipGetDeviceCount(int *count);
hipError_t hipGetDevice(int *device);
hipError_t hipSetDevice(int device);
hipError_t hipDeviceGet(int *device, int ordinal);
hipError_t hipDeviceGetName(char *name, int length, int device);
hipError_t hipDeviceGetPCIBusId(char *text, int length, int device);
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device);
hipError_t hipDeviceTotalMem(size_t *bytes, int device);
hipError_t hipMemGetInfo(size_t *free, size_t *total);
hipError_t hipDeviceSynchronize();
hipError_t hipDeviceCanAccessPeer(int *can_access, int device, int peer_device);
hipError_t hipDeviceEnablePeerAccess(int peer_device, unsigned flags);
hipError_t hipDeviceDisablePeerAccess(int peer_device);

hipError_t hipMalloc(void **pointer, size_t size);
hipError_t hipExtMallocWithFlags(void **pointer, size_t size, unsigned flags);
hipError_t hipMallocManaged(void **pointer, size_t size, unsigned flags);
hipError_t hipHostMalloc(void **pointer, size_t size, unsigned flags);
hipError_t hipFree(void *pointer);
hipError_t hipHostFree(void *pointer);
hipError_t hipHostRegister(void *pointer, size_t size, unsigned flags);
hipError_t hipHostUnregister(void *pointer);
hipError_t hipHostGetDevicePointer(void **device_pointer, void *host_pointer, unsigned flags);
hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer);
hipError_t hipMemGetAddressRange(void **base, size_t *size, void *pointer);

hipError_t hipMemcpy(void *destination, const void *source, size_t size, hipMemcpyKind kind);
hipError_t hipMemcpyAsync(void *destination, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream);
hipError_t hipMemcpyWithStream(void *destination, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream);
hipError_t hipMemset(void *destination, int value, size_t size);
hipError_t hipMemsetAsync(void *destination, int value, size_t size, hipStream_t stream);
hipError_t hipMemsetD8(void *destination, unsigned char value, size_t size);
hipError_t hipMemsetD8Async(void *destination, unsigned char value, size_t size, hipStream_t stream);
hipError_t hipStreamWriteValue32(hipStream_t stream, void *destination, uint32_t value, unsigned);
hipError_t hipStreamWaitValue64(hipStream_t stream, void *source, uint64_t value, unsigned flags, uint64_t mask);
hipError_t hipStreamWriteValue64(hipStream_t stream, void *destination, uint64_t value, unsigned);

hipError_t hipStreamCreate(hipStream_t *stream);
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags);
hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int);
hipError_t hipDeviceGetStreamPriorityRange(int *lowest, int *highest);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamQuery(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t handle, unsigned flags);
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *user_data);
hipError_t hipEventCreate(hipEvent_t *event);
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream);
hipError_t hipEventQuery(hipEvent_t handle);
hipError_t hipEventSynchronize(hipEvent_t handle);
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start_handle, hipEvent_t stop_handle);

hipError_t hipMemGetAllocationGranularity(size_t *granularity, const hipMemAllocationProp *properties, hipMemAllocationGranularity_flags option);
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *key, size_t size, const hipMemAllocationProp *properties, unsigned long long flags);
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t key);
hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *key, void *pointer);
hipError_t hipMemGetAllocationPropertiesFromHandle(hipMemAllocationProp *properties, hipMemGenericAllocationHandle_t key);
hipError_t hipMemAddressReserve(void **pointer, size_t size, size_t alignment, void *hint, unsigned long long flags);
hipError_t hipMemAddressFree(void *pointer, size_t size);
hipError_t hipMemMap(void *pointer, size_t size, size_t offset, hipMemGenericAllocationHandle_t key, unsigned long long flags);
hipError_t hipMemUnmap(void *pointer, size_t size);
hipError_t hipMemSetAccess(void *pointer, size_t size, const hipMemAccessDesc *grants, size_t count);
hipError_t hipMemGetAccess(unsigned long long *flags, const hipMemLocation *location, void *pointer);
hipError_t hipMemGetHandleForAddressRange(void *descriptor, void *pointer, size_t size, hipMemRangeHandleType type, unsigned long long);
hipError_t hipMemExportToShareableHandle(void *descriptor, hipMemGenericAllocationHandle_t key, hipMemAllocationHandleType type, unsigned long long flags);
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *key, void *source, hipMemAllocationHandleType type);

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *pointer);
hipError_t hipIpcOpenMemHandle(void **pointer, hipIpcMemHandle_t handle, unsigned flags);
hipError_t hipIpcCloseMemHandle(void *pointer);

hipError_t hipModuleLoadData(hipModule_t *handle, const void *image);
hipError_t hipModuleUnload(hipModule_t handle);
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t handle, const char *name);
hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, hipStream_t stream, void **parameters, void **extra);

} // extern "C"
