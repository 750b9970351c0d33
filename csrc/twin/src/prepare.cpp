// From the operands of a call to a tiled launch.
#include "prepare.h"

#include <algorithm>
#include <cctype>

#include "platform.h"
#include "register/op_def_registry.h"
#include "wrapper.h"

namespace twin {
namespace {

using Tensors = std::vector<std::optional<HostTensor>>;

bool Complete(const Tensors& given, const std::deque<ops::OpParamDef>& defined, const char* kind) {
  CHECK_COND(given.size() == defined.size(), false, "got %zu %s where %zu are defined", given.size(), kind,
             defined.size());
  for (size_t i = 0; i < given.size(); ++i) {
    CHECK_COND(given[i] || defined[i].option == ops::OPTIONAL, false, "%s is required",
               defined[i].name.c_str());
  }
  return true;
}

bool Fits(const Tensors& tensors, const std::deque<ops::OpParamDef>& defined, size_t combination) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i]) continue;
    const ge::DataType type = tensors[i]->description.GetDataType();
    const std::vector<ge::DataType>& types = defined[i].types;
    const bool fits = defined[i].anyOf ? std::ranges::count(types, type) > 0
                                       : combination < types.size() && types[combination] == type;
    if (!fits) return false;
  }
  return true;
}

bool MatchesDefinition(const Node& node, const ops::OpDef& definition, size_t& combination) {
  if (!Complete(node.inputs, definition.inputs, "inputs") ||
      !Complete(node.outputs, definition.outputs, "outputs"))
    return false;
  const std::vector<Attribute>& attributes = node.attributes.values;
  CHECK_COND(attributes.size() == definition.attributes.size(), false,
             "got %zu attributes where %zu are defined", attributes.size(), definition.attributes.size());
  for (size_t i = 0; i < attributes.size(); ++i) {
    CHECK_COND(attributes[i].index() == definition.attributes[i].example.index(), false,
               "attribute %s is not of its defined type", definition.attributes[i].name.c_str());
  }
  size_t combinations = 0;
  for (const auto* operands : {&definition.inputs, &definition.outputs}) {
    for (const ops::OpParamDef& operand : *operands)
      combinations = std::max(combinations, operand.types.size());
  }
  for (combination = 0; combination < combinations; ++combination) {
    if (Fits(node.inputs, definition.inputs, combination) &&
        Fits(node.outputs, definition.outputs, combination))
      return true;
  }
  LogError("%s is not defined for these dtypes", node.type.c_str());
  return false;
}

// CANN infers only for graphs. Doing it on every call keeps that code tested.
bool MatchesInference(const Node& node, const ops::OpDef& definition, const HostFunctions& host) {
  gert::InferShapeContext shapes(node);
  gert::InferDataTypeContext types(node);
  if (host.inferShape && host.inferShape(&shapes) != ge::GRAPH_SUCCESS) return false;
  if (host.inferType && host.inferType(&types) != ge::GRAPH_SUCCESS) return false;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!node.outputs[i]) continue;
    const char* name = definition.outputs[i].name.c_str();
    CHECK_COND(!host.inferShape || *shapes.GetOutputShape(i) == node.outputs[i]->shape.GetStorageShape(),
               false, "%s does not have its inferred shape", name);
    CHECK_COND(!host.inferType || types.GetOutputDataType(i) == node.outputs[i]->description.GetDataType(),
               false, "%s does not have its inferred dtype", name);
  }
  return true;
}

HostFunctions FunctionsOf(const Package& package, const std::string& type) {
  const ops::OpDef& definition = *package.definitions.at(type);
  HostFunctions all{definition.inferShape, definition.inferType, definition.core.tiling};
  for (const auto& [owner, some] : package.functions) {
    if (owner != type) continue;
    if (some->inferShape) all.inferShape = some->inferShape;
    if (some->inferType) all.inferType = some->inferType;
    if (some->tiling) all.tiling = some->tiling;
    if (some->parse) all.parse = some->parse, all.newCompileInfo = some->newCompileInfo;
  }
  return all;
}

}  // namespace

std::string KernelName(const std::string& type) {
  std::string name;
  for (char letter : type) {
    if (std::isupper(letter) && !name.empty()) name += '_';
    name += std::tolower(letter);
  }
  return name;
}

aclnnStatus Tile(const Package& package, const Chip& chip, aclOpExecutor& executor) {
  const Node& node = executor.node;
  const char* type = node.type.c_str();
  const ops::OpDef& definition = *package.definitions.at(type);
  const HostFunctions host = FunctionsOf(package, type);
  CHECK_COND(definition.core.chips.contains(chip.config), ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
             "%s is not defined for %s", type, chip.config);
  if (!MatchesDefinition(node, definition, executor.combination)) return ACLNN_ERR_PARAM_INVALID;
  if (!MatchesInference(node, definition, host)) return ACLNN_ERR_INNER_INFERSHAPE_ERROR;

  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i]) executor.node.inputs[i]->valueDepend = definition.inputs[i].valueDepend;
  }
  fe::PlatFormInfos platform{chip};
  const std::shared_ptr<void> compileInfo = host.parse ? host.newCompileInfo() : nullptr;
  gert::TilingParseContext parsing(node, platform, compileInfo.get());
  Plan& plan = executor.plan;
  gert::TilingContext context(node, platform, compileInfo.get(), plan);
  CHECK_COND((!host.parse || host.parse(&parsing) == ge::GRAPH_SUCCESS) && host.tiling &&
                 host.tiling(&context) == ge::GRAPH_SUCCESS,
             ACLNN_ERR_INNER_TILING_ERROR, "the tiling of %s failed", type);
  plan.tilingData.resize(std::min(plan.tilingData.size(), context.GetRawTilingData()->GetDataSize()));
  executor.definition = &definition;
  return ACLNN_SUCCESS;
}

aclnnStatus Bind(const Package& package, const std::string& name, aclOpExecutor& executor) {
  const Plan& plan = executor.plan;
  CHECK_COND(plan.blocks >= 1 && plan.blocks <= UINT16_MAX, ACLNN_ERR_INNER_TILING_ERROR,
             "%s is launched on %u blocks, outside 1 to 65535", name.c_str(), plan.blocks);
  CHECK_COND(package.kernels.contains(name), ACLNN_ERR_INNER_FIND_KERNEL_ERROR, "there is no kernel %s",
             name.c_str());
  Kernel& kernel = executor.branch = package.kernels.at(name);
  // Only a kernel without host code, and so without a type, may leave out the last two.
  const size_t tensors = executor.node.inputs.size() + executor.node.outputs.size();
  CHECK_COND(
      kernel.arguments <= tensors + 2 && kernel.arguments >= tensors + (executor.node.type.empty() ? 0 : 2),
      ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
      "%s takes %zu arguments, and is given %zu tensors, the workspace and the tiling", name.c_str(),
      kernel.arguments, tensors);

  kernel.tilingKey = plan.tilingKey;
  bool hasKeys = false, hasThisKey = false, hasTypes = false, typed = false, typedByKey = false;
  for (const Declaration& declared : *kernel.declarations) {
    if (declared.function != name && package.kernels.contains(declared.function)) continue;
    const bool matches = declared.tilingKey == plan.tilingKey;
    if (declared.kind == Declaration::kKey) {
      hasKeys = true;
      hasThisKey |= matches;
      continue;
    }
    hasTypes = true;
    if (declared.kind == Declaration::kTypeOfKey ? matches : !typedByKey) {
      kernel.type = declared.type;
      typed = true;
      typedByKey = declared.kind == Declaration::kTypeOfKey;
    }
  }
  // CANN compiles a kernel once for each TILING_KEY_IS, or else for key 0.
  CHECK_COND(hasKeys ? hasThisKey : plan.tilingKey == 0, ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
             "%s has no branch for tiling key %lu", name.c_str(), plan.tilingKey);
  CHECK_COND(typed || !hasTypes, ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
             "%s has no KERNEL_TASK_TYPE for tiling key %lu, and no KERNEL_TASK_TYPE_DEFAULT", name.c_str(),
             plan.tilingKey);
  if (!executor.node.type.empty() && kernel.type >= KERNEL_TYPE_MIX_AIV_1_0) {
    const uint64_t least = ClearsWorkspace(kernel) ? kSystemWorkspaceBytes : 1;
    CHECK_COND(executor.GetWorkspaceSize() >= least, ACLNN_ERR_INNER_TILING_ERROR,
               "%s has a MIX kernel type, so its tiling must ask for a workspace of %s", name.c_str(),
               ClearsWorkspace(kernel) ? "GetLibApiWorkSpaceSize() or more, which CANN clears"
                                       : "more than 0 bytes");
  }
  executor.kernel = &kernel;
  return ACLNN_SUCCESS;
}

}  // namespace twin
