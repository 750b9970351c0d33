// The second phase of an aclnn call: the launch, which here runs to its end.
#include "run.h"

#include <cstdlib>
#include <cstring>
#include <mutex>

#include "../model/request.h"
#include "function_hazards.h"
#include "hazards.h"
#include "platform.h"
#include "register/op_def_registry.h"
#include "tally.h"
#include "twin/executor.h"

namespace twin {
namespace {

std::mutex oneLaunchAtATime;
Tally lastTally;

bool ChecksAreOn() {
  const char* value = std::getenv("VLLM_ASCEND_K3_TWIN_CHECKS");
  return value && std::strcmp(value, "1") == 0;
}

void AddRegion(Launch& launch, const std::string& name, uint8_t* data, uint64_t bytes, bool writable) {
  const uint64_t begin = reinterpret_cast<uint64_t>(data), end = begin + bytes;
  // An output that is also an input is updated in place.
  const auto isInput = [&](const Region& other) {
    return !other.writable && other.begin < end && begin < other.end;
  };
  launch.regions.push_back(
      {name, begin, end, writable, !writable || std::ranges::any_of(launch.regions, isInput)});
}

void AddTensors(Launch& launch, const std::vector<std::optional<HostTensor>>& tensors,
                const std::deque<ops::OpParamDef>& defined, bool writable) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<HostTensor>& tensor = tensors[i];
    launch.arguments.push_back(tensor ? tensor->data : nullptr);
    if (!tensor) continue;
    const uint64_t size = ge::GetSizeByDataType(tensor->description.GetDataType());
    AddRegion(launch, defined[i].name, tensor->data, tensor->shape.GetStorageShape().GetShapeSize() * size,
              writable);
  }
}

Launch MakeLaunch(aclOpExecutor& executor, uint8_t* workspace) {
  Plan& plan = executor.plan;
  Launch launch{ChipOf(executor.kernel->architecture),
                *executor.kernel,
                {},
                {},
                nullptr,
                plan.blocks,
                plan.scheduleMode == 1};
  launch.autoSync = executor.autoSync;
  AddTensors(launch, executor.node.inputs, executor.definition->inputs, false);
  AddTensors(launch, executor.node.outputs, executor.definition->outputs, true);
  if (executor.GetWorkspaceSize() > kSystemWorkspaceBytes) {
    launch.userWorkspace = workspace + kSystemWorkspaceBytes;
    AddRegion(launch, "workspace", launch.userWorkspace, executor.GetWorkspaceSize() - kSystemWorkspaceBytes,
              true);
  }
  AddRegion(launch, "tiling", plan.tilingData.data(), plan.tilingData.size(), false);
  if (!executor.node.type.empty()) launch.systemWorkspace = workspace;
  // CANN's wrapper has already skipped the system's part.
  launch.arguments.insert(launch.arguments.end(), {launch.userWorkspace, plan.tilingData.data()});
  return launch;
}

}  // namespace

std::vector<std::string> RunLaunch(const Launch& launch, bool checks) {
  const std::lock_guard lock(oneLaunchAtATime);
  Machine machine(launch, !model::IsDry());
  machine.Observe(lastTally = {});
  std::optional<Hazards> hazards;
  std::optional<FunctionHazards> functionHazards;
  if (checks) {
    machine.Observe(hazards.emplace(machine));
    machine.Observe(functionHazards.emplace(machine));
  }
  return model::Run(machine);
}

}  // namespace twin

aclnnStatus CommonOpExecutorRun(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                aclrtStream) {
  using namespace twin;
  const std::unique_ptr<aclOpExecutor> owned(executor);
  CHECK_COND(executor && executor->kernel, ACLNN_ERR_PARAM_NULLPTR, "the executor holds no launch");
  CHECK_COND((workspace ? workspaceSize : 0) >= executor->GetWorkspaceSize(), ACLNN_ERR_PARAM_INVALID,
             "the workspace has %lu bytes, and %lu are needed", workspaceSize, executor->GetWorkspaceSize());
  const Launch launch = MakeLaunch(*executor, static_cast<uint8_t*>(workspace));

  const std::vector<std::string> reports = RunLaunch(launch, executor->checks.value_or(ChecksAreOn()));
  for (const std::string& report : reports) LogError("%s", report.c_str());
  return reports.empty() ? ACLNN_SUCCESS : ACLNN_ERR_RUNTIME_ERROR;
}

// Of the last launch, for each pipe in the order of twin::Pipe: instructions, bytes read and bytes written.
extern "C" __attribute__((visibility("default"))) void twinLastTally(uint64_t counts[twin::kPipes][3]) {
  const std::lock_guard lock(twin::oneLaunchAtATime);
  std::memcpy(counts, twin::lastTally.pipes.data(), sizeof(twin::lastTally.pipes));
}
