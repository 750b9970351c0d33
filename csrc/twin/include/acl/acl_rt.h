// The part of CANN's runtime that a program needs around its kernels. There is one device, and each launch or
// copy is over when its call returns.
#pragma once

#include <cstddef>
#include <cstdint>

typedef int aclError;
typedef void* aclrtStream;
typedef void* aclrtContext;

constexpr aclError ACL_SUCCESS = 0, ACL_ERROR_NONE = 0;
constexpr aclError ACL_ERROR_INVALID_PARAM = 100000, ACL_ERROR_BAD_ALLOC = 200000, ACL_ERROR_FAILURE = 500001;

enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY, ACL_MEM_MALLOC_NORMAL_ONLY };
enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_HOST,
  ACL_MEMCPY_HOST_TO_DEVICE,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE
};

#pragma GCC visibility push(default)
extern "C" {

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* devPtr);
aclError aclrtMallocHost(void** hostPtr, size_t size);
aclError aclrtFreeHost(void* hostPtr);
aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind);
aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count);
// It fails if the twin has reported a launch since the last call.
aclError aclrtSynchronizeDevice();
}
#pragma GCC visibility pop

inline aclError aclrtSynchronizeStream(aclrtStream) { return aclrtSynchronizeDevice(); }
inline aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                                 aclrtMemcpyKind kind, aclrtStream) {
  return aclrtMemcpy(dst, destMax, src, count, kind);
}

// With one device and no queue, these have nothing to set up.
inline aclError aclInit(const char*) { return ACL_SUCCESS; }
inline aclError aclFinalize() { return ACL_SUCCESS; }
inline aclError aclrtSetDevice(int32_t deviceId) { return deviceId ? ACL_ERROR_INVALID_PARAM : ACL_SUCCESS; }
inline aclError aclrtResetDevice(int32_t deviceId) { return aclrtSetDevice(deviceId); }
inline aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return *context = context, aclrtSetDevice(deviceId);
}
inline aclError aclrtDestroyContext(aclrtContext) { return ACL_SUCCESS; }
inline aclError aclrtCreateStream(aclrtStream* stream) { return *stream = stream, ACL_SUCCESS; }
inline aclError aclrtDestroyStream(aclrtStream) { return ACL_SUCCESS; }
