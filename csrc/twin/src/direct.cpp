// The C API behind vllm_ascend_k3.twin: calls that need no aclnn wrapper. Errors go to aclGetRecentErrMsg.
#include <algorithm>
#include <cctype>
#include <cstdio>

#include "platform.h"
#include "prepare.h"
#include "register/op_def_registry.h"

namespace twin {

struct DirectCall {
  std::unique_ptr<aclOpExecutor> executor = std::make_unique<aclOpExecutor>();
  std::map<std::string, Attribute> attributes;
  ops::OpDef bare;  // names the tensors of a kernel that has no definition
  std::string text;
};

namespace {

const char* DeviceType(ge::DataType type) {
  static const std::map<ge::DataType, const char*> kNames = {{ge::DT_FLOAT, "float"},
                                                             {ge::DT_FLOAT16, "half"},
                                                             {ge::DT_BF16, "bfloat16_t"},
                                                             {ge::DT_INT8, "int8_t"},
                                                             {ge::DT_INT16, "int16_t"},
                                                             {ge::DT_INT32, "int32_t"},
                                                             {ge::DT_INT64, "int64_t"},
                                                             {ge::DT_UINT8, "uint8_t"},
                                                             {ge::DT_UINT16, "uint16_t"},
                                                             {ge::DT_UINT32, "uint32_t"},
                                                             {ge::DT_UINT64, "uint64_t"},
                                                             {ge::DT_BOOL, "bool"},
                                                             {ge::DT_FLOAT8_E4M3FN, "fp8_e4m3fn_t"},
                                                             {ge::DT_FLOAT8_E5M2, "fp8_e5m2_t"},
                                                             {ge::DT_FLOAT8_E8M0, "fp8_e8m0_t"}};
  return kNames.at(type);
}

void AddTypeMacros(std::map<std::string, ge::DataType>& macros, const std::deque<ops::OpParamDef>& defined,
                   const std::vector<std::optional<HostTensor>>& tensors, size_t combination) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string name = defined[i].name;
    for (char& letter : name) letter = std::toupper(letter);
    macros[name] = tensors[i] ? tensors[i]->description.GetDataType()
                              : defined[i].types.at(defined[i].anyOf ? 0 : combination);
  }
}

bool TakeAttributes(DirectCall& call, const ops::OpDef& definition) {
  for (const ops::OpAttrDef& defined : definition.attributes) {
    auto given = call.attributes.extract(defined.name);
    CHECK_COND(given || !defined.required, false, "attribute %s is required", defined.name.c_str());
    Attribute value = given ? given.mapped() : defined.example;
    if (std::holds_alternative<float>(defined.example) && std::holds_alternative<int64_t>(value)) {
      value = static_cast<float>(std::get<int64_t>(value));
    }
    call.executor->node.attributes.values.push_back(value);
  }
  CHECK_COND(call.attributes.empty(), false, "no attribute %s is defined",
             call.attributes.begin()->first.c_str());
  return true;
}

}  // namespace
}  // namespace twin

using twin::DirectCall;

#pragma GCC visibility push(default)
extern "C" {

DirectCall* twinNewCall() { return new DirectCall; }
void twinFreeCall(DirectCall* call) { delete call; }

// A negative rank stands for an optional tensor that is left out.
void twinAddTensor(DirectCall* call, bool output, const char* name, int dtype, int rank, const int64_t* sizes,
                   uint8_t* data) {
  output ? call->bare.Output(name) : call->bare.Input(name);
  auto& tensor = (output ? call->executor->node.outputs : call->executor->node.inputs).emplace_back();
  if (rank < 0) return;
  tensor.emplace().data = data;
  tensor->description.SetDataType(static_cast<ge::DataType>(dtype));
  for (int axis = 0; axis < rank; ++axis) tensor->shape.MutableStorageShape().AppendDim(sizes[axis]);
}

void twinSetInt(DirectCall* call, const char* name, int64_t value) { call->attributes[name] = value; }
void twinSetFloat(DirectCall* call, const char* name, float value) { call->attributes[name] = value; }
void twinSetBool(DirectCall* call, const char* name, bool value) { call->attributes[name] = value; }
void twinSetString(DirectCall* call, const char* name, const char* value) {
  call->attributes[name] = std::string(value);
}
void twinSetInts(DirectCall* call, const char* name, const int64_t* values, size_t count) {
  call->attributes[name] = gert::TypedContinuousVector<int64_t>({values, values + count});
}

// Tiles the call. Returns the kernel's name, a newline, and the source that CANN puts before the kernel's.
const char* twinTile(DirectCall* call, const twin::Package* hosts, const char* type, int architecture) {
  aclOpExecutor& executor = *call->executor;
  CHECK_COND(hosts->definitions.contains(type), nullptr, "op_host defines no operator %s", type);
  const ops::OpDef& definition = *hosts->definitions.at(type);
  executor.node.type = type;
  if (!twin::TakeAttributes(*call, definition) || twin::Tile(*hosts, twin::ChipOf(architecture), executor)) {
    return nullptr;
  }
  std::map<std::string, ge::DataType> macros;
  twin::AddTypeMacros(macros, definition.inputs, executor.node.inputs, executor.combination);
  twin::AddTypeMacros(macros, definition.outputs, executor.node.outputs, executor.combination);
  call->text = twin::KernelName(type) + "\n";
  for (const auto& [name, dtype] : macros) {
    call->text += "#define DTYPE_" + name + " " + twin::DeviceType(dtype) + "\n";
  }
  if (hosts->tilingStructs.contains(type)) call->text += hosts->tilingStructs.at(type);
  return call->text.c_str();
}

// In place of tiling, for a kernel that has no host code.
void twinPlan(DirectCall* call, uint32_t blocks, uint64_t workspaceBytes, const uint8_t* tiling,
              size_t tilingBytes, uint64_t tilingKey, bool batchSchedule) {
  call->executor->definition = &call->bare;
  call->executor->plan = {{tiling, tiling + tilingBytes},
                          {workspaceBytes ? twin::kSystemWorkspaceBytes + workspaceBytes : 0},
                          tilingKey,
                          blocks,
                          batchSchedule};
}

void twinSetAutoSync(DirectCall* call, bool on) { call->executor->autoSync = on; }

aclnnStatus twinLaunch(DirectCall* call, const twin::Package* kernels, const char* name, bool checks) {
  if (const aclnnStatus status = twin::Bind(*kernels, name, *call->executor)) return status;
  call->executor->checks = checks;
  struct alignas(512) Line {
    uint8_t bytes[512];
  };
  const uint64_t bytes = call->executor->GetWorkspaceSize();
  const std::unique_ptr<Line[]> workspace(new (std::nothrow) Line[bytes / sizeof(Line) + 1]);
  const aclnnStatus status = CommonOpExecutorRun(workspace.get(), bytes, call->executor.release(), nullptr);
  std::fflush(stdout);  // A kernel may have called C's printf.
  return status;
}
}
#pragma GCC visibility pop
