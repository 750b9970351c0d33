// What a kernel prints. A run that moves no data has no values, so it neither prints nor asserts.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "elements.h"
#include "machine.h"

namespace twin {
namespace {

void PrintCore() {
  const Core& core = Machine::Running().Current();
  std::printf("[%s Block %ld/%ld] ", core.cube ? "AIC" : "AIV", core.blockIndex,
              BlockCount() * SubBlockCount());
}

}  // namespace

void Print(const char* format, ...) {
  if (Machine::IsRunning()) {
    if (!Machine::Running().Computes()) return;
    PrintCore();
  }
  va_list arguments;
  va_start(arguments, format);
  std::vprintf(format, arguments);
  va_end(arguments);
  std::fflush(stdout);
}

void FailAssertion(const Call& call, const char* condition, const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  // A report's first line is one line.
  std::string message = *text ? Format("%s: %s", condition, text) : condition;
  std::erase(message, '\n');
  if (!Machine::IsRunning()) {
    std::fprintf(stderr, "assertion failed: %s\n", message.c_str());
    std::abort();
  }
  if (Machine::Running().Computes()) Refuse(call, "assertion failed: %s", message.c_str());
}

void Dump(const Call& call, const View& view, uint32_t label, uint32_t count) {
  Machine& machine = Machine::Running();
  if (view.space == Space::kL0A || view.space == Space::kL0B)
    Refuse(call, "no path: %s cannot be printed", NameOf(view.space));
  machine.CheckAccess(call, {view, kRead, uint64_t{count} * SizeOf(view.type)});
  if (!machine.Computes()) return;
  PrintCore();
  std::printf("DumpTensor: desc=%u, addr=%s, data_type=%s, dump_size=%u\n[", label,
              machine.Describe(view.space, view.address).c_str(), NameOf(view.type), count);
  for (uint32_t i = 0; i < count; ++i)
    std::printf("%s%.*Lf", i ? ", " : "", IsInteger(view.type) ? 0 : 6,
                Load(view.type, machine.Data(view) + i * SizeOf(view.type)));
  std::printf("]\n");
  std::fflush(stdout);
}

}  // namespace twin
