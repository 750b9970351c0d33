// A program's device memory, and its launches. Each launch may read and write all that aclrtMalloc has given.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <utility>

#include "acl/acl_rt.h"
#include "platform.h"
#include "run.h"
#include "twin/program.h"

namespace twin {
namespace {

constexpr size_t kAlignment = 512;

std::map<uint64_t, Region> allocations;
int allocated = 0;
bool reported = false;

// executables.py finds the reports by this mark.
void Report(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) std::fprintf(stderr, "[twin] %s\n", line.c_str());
  reported = true;
}

bool OnDevice(const char* call, const void* pointer, size_t bytes) {
  const uint64_t begin = reinterpret_cast<uint64_t>(pointer);
  const auto after = allocations.upper_bound(begin);
  if (after != allocations.begin() && begin + bytes <= std::prev(after)->second.end) return true;
  Report(Format("out of bounds: the %zu bytes of %s lie in no memory from aclrtMalloc", bytes, call));
  return false;
}

// All ones, which is NaN.
aclError Allocate(void** pointer, size_t size) {
  if (!pointer || size == 0) return ACL_ERROR_INVALID_PARAM;
  if (posix_memalign(pointer, kAlignment, size)) return ACL_ERROR_BAD_ALLOC;
  std::memset(*pointer, 0xFF, size);
  return ACL_SUCCESS;
}

}  // namespace

void RunInProgram(const ProgramLaunch& given, int64_t blocks, void (*entry)(uint8_t* const*), void* closure) {
  if (blocks < 1 || blocks > UINT16_MAX)
    return Report(Format("%s is launched on %ld blocks, outside 1 to 65535", given.name, blocks));
  Kernel kernel{given.architecture, 1, entry, given.declarations, given.type};
  for (const Declaration& declared : *given.declarations) {
    if (declared.kind == Declaration::kDefaultType && std::strcmp(declared.function, given.name) == 0)
      kernel.type = declared.type;
  }
  Launch launch{ChipOf(given.architecture),
                kernel,
                {static_cast<uint8_t*>(closure)},
                {},
                nullptr,
                static_cast<uint32_t>(blocks),
                given.batchSchedule};
  launch.autoSync = given.autoSync;
  for (const auto& [begin, region] : allocations) launch.regions.push_back(region);
  for (const std::string& report : RunLaunch(launch, given.checks)) Report(report);
}

}  // namespace twin

using namespace twin;

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy) {
  if (const aclError error = Allocate(devPtr, size)) return error;
  const uint64_t begin = reinterpret_cast<uint64_t>(*devPtr);
  allocations[begin] = {Format("allocation%d", ++allocated), begin, begin + size, true, true};
  return ACL_SUCCESS;
}

aclError aclrtFree(void* devPtr) {
  if (!allocations.erase(reinterpret_cast<uint64_t>(devPtr))) return ACL_ERROR_INVALID_PARAM;
  return std::free(devPtr), ACL_SUCCESS;
}

aclError aclrtMallocHost(void** hostPtr, size_t size) { return Allocate(hostPtr, size); }
aclError aclrtFreeHost(void* hostPtr) { return std::free(hostPtr), ACL_SUCCESS; }

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind) {
  const bool toDevice = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  const bool fromDevice = kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  if (count > destMax || (toDevice && !OnDevice("aclrtMemcpy", dst, count)) ||
      (fromDevice && !OnDevice("aclrtMemcpy", src, count)))
    return ACL_ERROR_INVALID_PARAM;
  return std::memmove(dst, src, count), ACL_SUCCESS;
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  if (count > maxCount) return ACL_ERROR_INVALID_PARAM;
  return std::memset(devPtr, value, count), ACL_SUCCESS;
}

aclError aclrtSynchronizeDevice() { return std::exchange(reported, false) ? ACL_ERROR_FAILURE : ACL_SUCCESS; }
