// The wording of reports, and the checks on parameters that all units share.
#include <dlfcn.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "machine.h"
#include "mutation.h"

namespace twin {
namespace {

std::string FormatList(const char* format, va_list arguments) {
  char text[2048];
  std::vsnprintf(text, sizeof(text), format, arguments);
  return text;
}

}  // namespace

Call::Call(const char* name) : name(name), site(__builtin_return_address(0)) {}

std::string Format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return text;
}

std::string PlaceOf(const void* site) {
  if (mutation::Active()) return "a mutant";
  Dl_info library{};
  dladdr(site, &library);
  // The site is a return address, which may already belong to the next line.
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(site) - 1 - reinterpret_cast<uintptr_t>(library.dli_fbase);
  return Format("<%s>+0x%lx", library.dli_fname, offset);
}

std::string Describe(const Core& core, const Call& call) {
  return Format("%s on %s at ", call.name, core.Name().c_str()) + PlaceOf(call.site);
}

std::string CounterOverflow(int flag) {
  return Format("the counter of flag %d can pass %zu", flag, Core::kMaxFlagCount);
}

void Refuse(const Call& call, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const std::string reason = FormatList(format, arguments);
  va_end(arguments);
  Machine& machine = Machine::Running();
  machine.Stop(reason + "\n  " + Describe(machine.Current(), call));
}

void RequireRange(const Call& call, const char* parameter, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    Refuse(call, "%s is %ld, outside %ld to %ld", parameter, value, least, most);
}

void RequireView(const Call& call, const char* operand, const View& view, Space space, uint32_t alignment) {
  if (view.space != space)
    Refuse(call, "%s lies in %s, not in %s", operand, NameOf(view.space), NameOf(space));
  if (view.address % alignment) {
    Refuse(call, "%s at %s is not aligned to %u bytes", operand,
           Machine::Running().Describe(space, view.address).c_str(), alignment);
  }
}

void RequireType(const Call& call, DType type, std::initializer_list<DType> accepted) {
  if (std::ranges::count(accepted, type)) return;
  std::string names;
  for (DType each : accepted) names += (names.empty() ? "" : ", ") + std::string(NameOf(each));
  Refuse(call, "dtype %s: on %s this takes %s", NameOf(type), Machine::Running().launch.chip.name,
         names.c_str());
}

}  // namespace twin
