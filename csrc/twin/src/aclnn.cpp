// The first phase of every aclnn function: the definition says what each argument is.
#include "platform.h"
#include "prepare.h"
#include "register/op_def_registry.h"

namespace twin {
namespace {

aclnnStatus AddTensor(std::vector<std::optional<HostTensor>>& tensors, const ops::OpParamDef& defined,
                      const AclnnArgument& argument) {
  const aclTensor* tensor = std::get<const aclTensor*>(argument);
  CHECK_COND(tensor || defined.option == ops::OPTIONAL, ACLNN_ERR_PARAM_NULLPTR, "%s is required",
             defined.name.c_str());
  tensors.push_back(tensor ? std::optional<HostTensor>(*tensor) : std::nullopt);
  return ACLNN_SUCCESS;
}

aclnnStatus AddAttribute(std::vector<Attribute>& values, const ops::OpAttrDef& defined,
                         const AclnnArgument& argument) {
  if (const auto* integer = std::get_if<int64_t>(&argument)) {
    values.push_back(*integer);
  } else if (const auto* real = std::get_if<double>(&argument)) {
    values.push_back(static_cast<float>(*real));
  } else if (const auto* flag = std::get_if<bool>(&argument)) {
    values.push_back(*flag);
  } else if (const aclIntArray* list = std::get<const aclIntArray*>(argument)) {
    // In CANN an empty array has no address, and a generated function takes no attribute without one.
    CHECK_COND(!list->values.empty(), ACLNN_ERR_INNER_NULLPTR, "attribute %s is empty", defined.name.c_str());
    values.push_back(gert::TypedContinuousVector(list->values));
  } else {
    CHECK_COND(!defined.required, ACLNN_ERR_PARAM_NULLPTR, "attribute %s is required", defined.name.c_str());
    values.push_back(defined.example);
  }
  return ACLNN_SUCCESS;
}

aclnnStatus ReadNode(Node& node, const ops::OpDef& definition, const std::vector<AclnnArgument>& arguments) {
  size_t next = 0;
  for (const ops::OpParamDef& input : definition.inputs) {
    if (const aclnnStatus status = AddTensor(node.inputs, input, arguments.at(next++))) return status;
  }
  for (const ops::OpAttrDef& attribute : definition.attributes) {
    if (const aclnnStatus status = AddAttribute(node.attributes.values, attribute, arguments.at(next++)))
      return status;
  }
  for (const ops::OpParamDef& output : definition.outputs) {
    const std::optional<size_t> input = InPlaceInput(definition, output);
    if (const aclnnStatus status = AddTensor(node.outputs, output, arguments.at(input ? *input : next++)))
      return status;
  }
  return ACLNN_SUCCESS;
}

}  // namespace

aclnnStatus GetWorkspaceSize(const Package& package, const char* type,
                             const std::vector<AclnnArgument>& arguments, uint64_t* workspaceSize,
                             aclOpExecutor** executor) {
  CHECK_RET(workspaceSize && executor, ACLNN_ERR_PARAM_NULLPTR);
  const std::string name = KernelName(type);
  CHECK_COND(package.definitions.contains(type) && package.kernels.contains(name),
             ACLNN_ERR_INNER_FIND_KERNEL_ERROR, "%s needs a definition and a kernel %s", type, name.c_str());
  auto made = std::make_unique<aclOpExecutor>();
  made->node.type = type;
  const Chip& chip = ChipOf(package.kernels.at(name).architecture);
  if (const aclnnStatus status = ReadNode(made->node, *package.definitions.at(type), arguments))
    return status;
  if (const aclnnStatus status = Tile(package, chip, *made)) return status;
  if (const aclnnStatus status = Bind(package, name, *made)) return status;
  *workspaceSize = made->GetWorkspaceSize();
  *executor = made.release();
  return ACLNN_SUCCESS;
}

}  // namespace twin
