#pragma once

#include "acl/acl_rt.h"
#include "aclnn/acl_meta.h"

// This thread's errors since the last call, or null.
extern "C" __attribute__((visibility("default"))) const char* aclGetRecentErrMsg();
