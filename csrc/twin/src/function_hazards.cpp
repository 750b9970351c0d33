#include "function_hazards.h"

namespace twin {
namespace {

// Whether the function's last step reads, through any others, the result of step `load`.
bool Feeds(const Function& function, uint32_t load) {
  std::vector<bool> fed(function.steps.size() + 1 - load);
  fed[0] = true;
  for (uint32_t i = 1; i < fed.size(); ++i) {
    for (uint32_t source : function.Step(load + i).sources) {
      if (source >= load && fed[source - load]) fed[i] = true;
    }
  }
  return fed.back();
}

}  // namespace

void FunctionHazards::Execute(const Core& core, const Instruction& instruction) {
  if (!instruction.function) return;
  const Function& function = *instruction.function;
  const Access& access = instruction.accesses.front();
  const Ticket step = function.steps.size();

  const auto check = [&](uint64_t address, Ticket earlier, bool stored) {
    if (earlier <= function.barriers[stored][access.write]) return;
    const Call& first = function.Step(earlier).call;
    if (machine_.HasReported(instruction.call.site, first.site) || (!stored && Feeds(function, earlier)))
      return;
    const auto kind = [](bool stores) { return stores ? "VEC_STORE" : "VEC_LOAD"; };
    const auto verb = [](bool stores) { return stores ? "\n  written by " : "\n  read by "; };
    machine_.Report(Format("missing LocalMemBar<%s, %s>: nothing orders two accesses to ", kind(stored),
                           kind(access.write)) +
                        machine_.Describe(Space::kUb, address) + verb(stored) + Describe(core, first) +
                        verb(access.write) + Describe(core, instruction.call),
                    instruction.call.site, first.site);
  };
  access.ForEachRun([&](uint64_t begin, uint64_t bytes) {
    if (access.write) {
      shadow_.Write(begin, begin + bytes, step, true, [&](uint64_t address, const AccessRecord& record) {
        check(address, record.writer, kWrite);
        for (Ticket reader : record.readers) check(address, reader, kRead);
      });
    } else {
      shadow_.Read(begin, begin + bytes, [&](uint64_t address, uint64_t, AccessRecord& record) {
        check(address, record.writer, kWrite);
        record.readers.push_back(step);
      });
    }
  });
}

}  // namespace twin
