#pragma once

#include "twin/host_types.h"

#define ACLNN_SUCCESS 0
#define ACLNN_ERR_PARAM_NULLPTR 161001
#define ACLNN_ERR_PARAM_INVALID 161002
#define ACLNN_ERR_RUNTIME_ERROR 361001
#define ACLNN_ERR_INNER_INFERSHAPE_ERROR 561001
#define ACLNN_ERR_INNER_TILING_ERROR 561002
#define ACLNN_ERR_INNER_FIND_KERNEL_ERROR 561003
#define ACLNN_ERR_INNER_NULLPTR 561103

#define CHECK_COND(condition, status, ...) \
  do {                                     \
    if (!(condition)) {                    \
      twin::LogError(__VA_ARGS__);         \
      return status;                       \
    }                                      \
  } while (false)
#define CHECK_RET(condition, status) CHECK_COND(condition, status, "check %s failed", #condition)
