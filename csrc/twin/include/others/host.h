// The logging macros and helpers of CANN's that other people's tiling code uses.
#pragma once

#include <array>
#include <cerrno>
#include <cstring>
#include <set>

#include "register/op_impl_registry.h"
#include "tiling/platform/platform_ascendc.h"

// Only errors are kept.
enum { DLOG_DEBUG = 0, DLOG_INFO = 1, DLOG_WARN = 2, DLOG_ERROR = 3, OP = 63 };
inline int32_t CheckLogLevel(int32_t, int32_t logLevel) { return logLevel >= DLOG_ERROR; }

inline int32_t AlogCheckDebugLevel(int32_t moduleId, int32_t logLevel) {
  return CheckLogLevel(moduleId, logLevel);
}

#define AlogRecord(...) static_cast<void>(0)
#define OpLogSub(...) static_cast<void>(0)
#define REPORT_INNER_ERR_MSG(code, ...) twin::LogError(__VA_ARGS__)
#ifndef OP_LOGE
#define OP_LOGD(...) static_cast<void>(0)
#define OP_LOGI(...) static_cast<void>(0)
#define OP_LOGW(...) static_cast<void>(0)
#define OP_LOGE(node, ...) twin::LogError(__VA_ARGS__)
#define OP_CHECK_IF(condition, log, action) \
  do {                                      \
    if (condition) {                        \
      log;                                  \
      action;                               \
    }                                       \
  } while (false)
#define OP_CHECK_NULL_WITH_CONTEXT(context, pointer) \
  OP_CHECK_IF((pointer) == nullptr, OP_LOGE(context, "%s is null", #pointer), return ge::GRAPH_FAILED)
#endif

using errno_t = int;
constexpr errno_t EOK = 0;

inline errno_t memcpy_s(void* dest, size_t destMax, const void* src, size_t count) {
  if (count > destMax) return ERANGE;
  std::memcpy(dest, src, count);
  return EOK;
}

namespace ge {

inline int32_t GetPrimaryFormat(int32_t format) { return format & 0xFF; }

// For log lines, so the numbers will do.
struct TypeUtils {
  static std::string DataTypeToSerialString(DataType type) { return std::to_string(type); }
  static std::string FormatToSerialString(Format format) { return std::to_string(format); }
};

// An operator's prototype for the graph compiler, which the twin reads past.
struct Prototype {
  constexpr Prototype TwinSkip() const { return {}; }
};

}  // namespace ge

#define REG_OP(Type) [[maybe_unused]] constexpr ge::Prototype kTwinPrototypeOf##Type = ge::Prototype()
#define INPUT(...) TwinSkip()
#define OPTIONAL_INPUT(...) TwinSkip()
#define OUTPUT(...) TwinSkip()
#define ATTR(...) TwinSkip()
#define OP_END_FACTORY_REG(Type) TwinSkip();

namespace Ops::Base {

// The twin knows every shape.
inline bool IsUnknownRank(const gert::Shape&) { return false; }

// Rounds upwards, and leaves x as it is when y is 0.
template <typename T>
T CeilDiv(T x, T y) {
  return y == 0 ? x : x / y + (x % y != 0 && (x > 0) == (y > 0));
}

template <typename T>
T CeilAlign(T x, T align) {
  return CeilDiv(x, align) * align;
}

}  // namespace Ops::Base
