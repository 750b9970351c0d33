// The operators of one shared library, which were compiled for one chip.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

enum KernelMetaType {
  KERNEL_TYPE_AIV_ONLY,
  KERNEL_TYPE_AIC_ONLY,
  KERNEL_TYPE_MIX_AIV_1_0,
  KERNEL_TYPE_MIX_AIC_1_0,
  KERNEL_TYPE_MIX_AIC_1_1,
  KERNEL_TYPE_MIX_AIC_1_2
};

namespace ops {
class OpDef;
}

namespace twin {

struct HostFunctions;

// What a macro in a kernel's body tells the device compiler.
struct Declaration {
  enum Kind { kDefaultType, kTypeOfKey, kKey } kind;
  const char* function;
  uint64_t tilingKey;
  KernelMetaType type;
};

struct Kernel {
  int architecture = 0;
  size_t arguments = 0;
  void (*entry)(uint8_t* const* arguments) = nullptr;
  const std::vector<Declaration>* declarations = nullptr;  // of its whole source file
  // Set for one launch.
  KernelMetaType type = KERNEL_TYPE_AIV_ONLY;
  uint64_t tilingKey = 0;
  // Where the cube cores have a build of their own.
  void (*cubeEntry)(uint8_t* const* arguments) = nullptr;
};

struct Package {
  // By operator type.
  std::map<std::string, const ops::OpDef*> definitions;
  std::multimap<std::string, const HostFunctions*> functions;  // those registered apart from a definition
  std::map<std::string, std::string> tilingStructs;            // the source that a kernel's build is given
  // By function name.
  std::map<std::string, Kernel> kernels;
};

// Hidden, so that each library has its own.
__attribute__((visibility("hidden"))) inline Package& ThisPackage() {
  static Package package;
  return package;
}

template <typename... Arguments, size_t... I>
void CallKernel(void (*function)(Arguments...), uint8_t* const* arguments, std::index_sequence<I...>) {
  static_assert((std::is_pointer_v<Arguments> && ...),
                "twin.Kernels passes only pointers: run this one with twin.Program");
  function(reinterpret_cast<Arguments>(arguments[I])...);
}

template <auto Function, typename... Arguments>
bool RegisterKernel(const char* name, int architecture, const std::vector<Declaration>& declarations,
                    void (*)(Arguments...)) {
  const auto entry = [](uint8_t* const* all) {
    CallKernel(Function, all, std::index_sequence_for<Arguments...>());
  };
  ThisPackage().kernels[name] = {architecture, sizeof...(Arguments), entry, &declarations};
  return true;
}

}  // namespace twin

extern "C" __attribute__((visibility("default"), used)) inline const twin::Package* twinPackage() {
  return &twin::ThisPackage();
}
