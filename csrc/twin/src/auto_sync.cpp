#include "auto_sync.h"

#include <algorithm>
#include <string_view>

namespace twin {
namespace {

constexpr int Index(Pipe pipe) { return static_cast<int>(pipe); }

// The compiler sees only the scalar accesses that the page lists, and CreateVecIndex's, which are SetValue.
// That leaves out GlobalTensor::SetValue, and the pointer through which a reduction stores its result.
bool IsListed(std::string_view call, const Access& access) {
  if (access.view.space == Space::kGm) return call == "GetValue";
  return call == "GetValue" || call == "SetValue" || call == "CreateVecIndex";
}

}  // namespace

AutoSync::AutoSync(Machine& machine) : machine_(machine), issued_(1) {
  cores_.reserve(machine.cores.size());
  for (size_t i = 0; i < machine.cores.size(); ++i) cores_.push_back({Shadow(&pool_), Shadow(&pool_)});
}

// The compiler follows tensors, and not the pointers of a vector function. But A5's hardware orders all of
// pipe V.
bool AutoSync::Covers(const Issued& earlier, const Issued& later) const {
  if (earlier.pipe == later.pipe) return earlier.pipe == Pipe::kV && !earlier.inFunction;
  return (earlier.pipe == Pipe::kS || later.pipe == Pipe::kS) && !earlier.inFunction && !later.inFunction;
}

void AutoSync::Insert(const Core& core, const Instruction& instruction) {
  if (core.cube) return;
  CoreState& state = cores_[core.index];
  const Issued self{instruction.pipe, instruction.function != nullptr};
  const Ticket ticket = issued_.size();
  issued_.push_back(self);
  const auto await = [&](Ticket earlier) {
    if (earlier == 0 || earlier == ticket || !Covers(issued_[earlier], self)) return;
    const Pipe from = issued_[earlier].pipe;
    if (earlier > std::max(state.awaited[Index(self.pipe)][Index(from)], state.awaited[0][Index(from)]))
      machine_.Order(instruction.call, from, self.pipe);
  };
  for (const Access& access : instruction.accesses) {
    const bool global = access.view.space == Space::kGm, scalar = self.pipe == Pipe::kS;
    if (scalar && !IsListed(instruction.call.name, access)) continue;
    Shadow& shadow = global ? state.global : state.ub;
    access.ForEachRun([&](uint64_t address, uint64_t bytes) {
      if (access.write) {
        return shadow.Write(address, address + bytes, ticket, true, [&](uint64_t, AccessRecord& record) {
          await(record.writer);
          std::ranges::for_each(record.readers, await);
        });
      }
      shadow.Read(address, address + bytes, [&](uint64_t, uint64_t, AccessRecord& record) {
        await(record.writer);
        // A scalar load is over before the next instruction is issued.
        if (scalar) return;
        // A wait for this read covers the earlier ones of its pipe. But this instruction may write here too.
        const Ticket covered =
            self.pipe == Pipe::kV ? state.awaited[Index(Pipe::kV)][Index(Pipe::kV)] : ticket;
        std::erase_if(record.readers, [&](Ticket earlier) {
          return issued_[earlier].pipe == self.pipe && earlier <= covered;
        });
        record.readers.push_back(ticket);
      });
    });
  }
  state.last[Index(self.pipe)] = ticket;
}

void AutoSync::Signal(const Core& core, const Call&, Pipe pipe, uint64_t signal, uint32_t) {
  signals_[signal] = {core.index, pipe, cores_[core.index].last[Index(pipe)]};
}

void AutoSync::Wait(const Core& core, const Call&, Pipe pipe, std::span<const uint64_t> signals) {
  for (uint64_t signal : signals) {
    const auto raised = signals_.find(signal);
    if (raised == signals_.end() || raised->second.core != core.index) continue;
    Ticket& awaited = cores_[core.index].awaited[Index(pipe)][Index(raised->second.pipe)];
    awaited = std::max(awaited, raised->second.last);
    signals_.erase(raised);
  }
}

void AutoSync::Barrier(const Core& core, const Call&, Pipe pipe) {
  CoreState& state = cores_[core.index];
  if (pipe == Pipe::kAll) {
    state.awaited.fill(state.last);
  } else {
    state.awaited[Index(pipe)][Index(pipe)] = state.last[Index(pipe)];
  }
}

}  // namespace twin
