// The twin's counterpart of CANN's op_build. Linked with the operators' definitions, it writes their aclnn
// functions with the parameters that CANN gives them. Each passes its arguments on to twin/executor.h.
#include <fstream>
#include <iostream>
#include <stdexcept>

#include "register/op_def_registry.h"

namespace {

const char* ParameterType(const ops::OpAttrDef& attribute) {
  if (std::holds_alternative<int64_t>(attribute.example)) return "int64_t";
  if (std::holds_alternative<float>(attribute.example)) return "double";
  if (std::holds_alternative<bool>(attribute.example)) return "bool";
  if (!std::holds_alternative<std::string>(attribute.example)) return "const aclIntArray*";
  throw std::runtime_error("attribute " + attribute.name + " is a string, which the launcher does not pass");
}

std::vector<const char*> ParameterTypes(const ops::OpDef& definition) {
  std::vector<const char*> types(definition.inputs.size(), "const aclTensor*");
  for (const ops::OpAttrDef& attribute : definition.attributes) types.push_back(ParameterType(attribute));
  for (const ops::OpParamDef& output : definition.outputs) {
    const std::optional<size_t> input = twin::InPlaceInput(definition, output);
    if (!input) {
      types.push_back("const aclTensor*");
    } else if (output.option == ops::OPTIONAL || definition.inputs[*input].option == ops::OPTIONAL) {
      // CANN's generator knows an in-place operand by the ending Ref, and would name this one RefOptional.
      throw std::runtime_error(output.name + " is updated in place, so it cannot be optional");
    } else {
      types[*input] = "aclTensor*";
    }
  }
  return types;
}

void WriteOperator(std::ostream& out, const std::string& type, const ops::OpDef& definition) {
  std::string parameters, arguments;
  size_t count = 0;
  for (const char* parameter : ParameterTypes(definition)) {
    const std::string name = "a" + std::to_string(count++);
    parameters += parameter + (" " + name) + ", ";
    arguments += name + ", ";
  }
  out << "\nK3_EXPORT aclnnStatus aclnn" << type << "GetWorkspaceSize(" << parameters
      << "uint64_t* bytes, aclOpExecutor** executor) {\n"
      << "  return twin::GetWorkspaceSize(twin::ThisPackage(), \"" << type << "\", {" << arguments
      << "}, bytes, executor);\n}\n"
      << "K3_EXPORT aclnnStatus aclnn" << type
      << "(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream) {\n"
      << "  return CommonOpExecutorRun(workspace, bytes, executor, stream);\n}\n"
      << "K3_ENTRY(" << type << ");\n";
}

}  // namespace

// The one argument is the file to write.
int main(int count, char** arguments) {
  if (count != 2) return 2;
  std::ofstream out(arguments[1]);
  out << "#include \"launcher/entry.h\"\n#include \"twin/executor.h\"\n";
  for (const auto& [type, definition] : twin::ThisPackage().definitions) {
    try {
      WriteOperator(out, type, *definition);
    } catch (const std::runtime_error& error) {
      std::cerr << type << ": error: " << error.what() << "\n";
      return 1;
    }
  }
  return out.flush() ? 0 : 1;
}
