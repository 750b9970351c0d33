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
  const Package* cubeKernels = nullptr;
};

namespace {

// Each dtype's macro and type in a kernel.
const std::map<ge::DataType, std::pair<std::string, std::string>> kDeviceTypes = {
    {ge::DT_FLOAT, {"DT_FLOAT", "float"}},
    {ge::DT_FLOAT16, {"DT_FLOAT16", "half"}},
    {ge::DT_BF16, {"DT_BF16", "bfloat16_t"}},
    {ge::DT_INT8, {"DT_INT8", "int8_t"}},
    {ge::DT_INT16, {"DT_INT16", "int16_t"}},
    {ge::DT_INT32, {"DT_INT32", "int32_t"}},
    {ge::DT_INT64, {"DT_INT64", "int64_t"}},
    {ge::DT_UINT8, {"DT_UINT8", "uint8_t"}},
    {ge::DT_UINT16, {"DT_UINT16", "uint16_t"}},
    {ge::DT_UINT32, {"DT_UINT32", "uint32_t"}},
    {ge::DT_UINT64, {"DT_UINT64", "uint64_t"}},
    {ge::DT_BOOL, {"DT_BOOL", "bool"}},
    {ge::DT_FLOAT8_E4M3FN, {"DT_FLOAT8_E4M3FN", "fp8_e4m3fn_t"}},
    {ge::DT_FLOAT8_E5M2, {"DT_FLOAT8_E5M2", "fp8_e5m2_t"}},
    {ge::DT_FLOAT8_E8M0, {"DT_FLOAT8_E8M0", "fp8_e8m0_t"}}};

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
    const auto* list = std::get_if<gert::TypedContinuousVector<int64_t>>(&value);
    if (list && std::holds_alternative<gert::TypedContinuousVector<uint8_t>>(defined.example))
      value = gert::TypedContinuousVector<uint8_t>({list->GetData(), list->GetData() + list->GetSize()});
    gert::RuntimeAttrs& attributes = call.executor->node.attributes;
    if (const float* number = std::get_if<float>(&value))
      attributes.doubles[attributes.values.size()] = *number;
    attributes.values.push_back(value);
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

// Tiles the call. Returns a line with the kernel's name, one with its file's, and the source that CANN puts
// before that.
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
  const std::string kernel = twin::KernelName(type),
                    &file = definition.core.chips.at(twin::ChipOf(architecture).config);
  call->text = kernel + "\n" + (file.empty() ? kernel : file) + "\n";
  const auto define = [&](const std::string& name, const std::string& value) {
    call->text += "#define " + name + " " + value + "\n";
  };
  define("TILING_KEY_VAR", std::to_string(executor.plan.tilingKey) + "UL");
  for (const auto& [dtype, names] : twin::kDeviceTypes) define(names.first, std::to_string(dtype));
  for (const auto& [name, dtype] : macros) {
    define("ORIG_DTYPE_" + name, twin::kDeviceTypes.at(dtype).first);
    define("DTYPE_" + name, twin::kDeviceTypes.at(dtype).second);
  }
  if (hosts->tilingStructs.contains(type))
    call->text +=
        "#ifndef TWIN_OWN_TILING\n#include <cstdint>\n" + hosts->tilingStructs.at(type) + "#endif\n";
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
void twinUseOnCubeCores(DirectCall* call, const twin::Package* kernels) { call->cubeKernels = kernels; }

aclnnStatus twinLaunch(DirectCall* call, const twin::Package* kernels, const char* name, bool checks) {
  if (const aclnnStatus status = twin::Bind(*kernels, name, *call->executor)) return status;
  if (call->cubeKernels) call->executor->branch.cubeEntry = call->cubeKernels->kernels.at(name).entry;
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
