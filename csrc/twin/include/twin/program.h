// What twin/sources.py makes of `kernel<<<blocks, ubBytes, stream>>>(arguments)` in a program.
#pragma once

#include "twin/package.h"

namespace twin {

struct ProgramLaunch {
  const char* name;
  // From the kernel's qualifiers. A KERNEL_TASK_TYPE_DEFAULT in its body comes first.
  KernelMetaType type;
  bool batchSchedule;
  bool checks, autoSync;
  int architecture;
  const std::vector<Declaration>* declarations;
};

// Each core calls `entry` with `closure` as its one argument. Reports go to the standard error.
__attribute__((visibility("default"))) void RunInProgram(const ProgramLaunch& launch, int64_t blocks,
                                                         void (*entry)(uint8_t* const*), void* closure);

template <typename Function, typename UbBytes = int>
auto Launcher(const ProgramLaunch& launch, Function kernel, int64_t blocks, UbBytes = 0,
              void* /*stream*/ = nullptr) {
  return [=](auto... arguments) {
    auto call = [&] { kernel(arguments...); };
    const auto entry = [](uint8_t* const* closure) { (*reinterpret_cast<decltype(call)*>(*closure))(); };
    RunInProgram(launch, blocks, entry, &call);
  };
}

}  // namespace twin
