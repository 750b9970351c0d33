// The executor between the two phases of an aclnn call, and those phases for any operator.
#pragma once

#include <memory>
#include <variant>

#include "aclnn/acl_meta.h"
#include "opdev/op_log.h"
#include "twin/contexts.h"
#include "twin/package.h"

struct aclTensor : twin::HostTensor {};

struct aclIntArray {
  std::vector<int64_t> values;
};

// It holds one launch.
struct aclOpExecutor {
  uint64_t GetWorkspaceSize() const { return plan.workspaces.empty() ? 0 : plan.workspaces[0]; }

  const ops::OpDef* definition = nullptr;
  const twin::Kernel* kernel = nullptr;
  twin::Kernel branch;         // what `kernel` points to
  size_t combination = 0;      // of the definition's dtypes
  std::optional<bool> checks;  // where the environment is not to decide
  bool autoSync = false;
  twin::Node node;
  twin::Plan plan;
};

#pragma GCC visibility push(default)
namespace twin {

using AclnnArgument = std::variant<const aclTensor*, const aclIntArray*, int64_t, double, bool>;

// The first phase. `arguments` are the inputs, the attributes, and the outputs that are not also inputs.
aclnnStatus GetWorkspaceSize(const Package& package, const char* type,
                             const std::vector<AclnnArgument>& arguments, uint64_t* workspaceSize,
                             aclOpExecutor** executor);

}  // namespace twin

// The second phase, which frees the executor.
aclnnStatus CommonOpExecutorRun(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                aclrtStream stream);
#pragma GCC visibility pop
