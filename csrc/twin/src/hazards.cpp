#include "hazards.h"

#include <algorithm>

namespace twin {
namespace {

// An agent is a pipe of a core. Scalar loads are one of their own: they are over before the next instruction
// is issued, where a scalar store needs an event.
constexpr uint32_t kScalarLoads = kPipes;
constexpr uint32_t kAgentsPerCore = kPipes + 1;

uint32_t Agent(const Core& core, uint32_t pipe) { return core.index * kAgentsPerCore + pipe; }
uint32_t Agent(const Core& core, Pipe pipe) { return Agent(core, static_cast<uint32_t>(pipe)); }

// No observer sees a store through a pointer. But fresh memory is all ones, so any other byte shows one.
bool WasStoredByPointer(Machine& machine, Space space, uint64_t address, uint64_t bytes) {
  if (space != Space::kUb || machine.Current().exposed.empty()) return false;
  const uint8_t* data = machine.Data({.space = space, .address = address});
  return std::any_of(data, data + bytes, [](uint8_t byte) { return byte != UINT8_MAX; });
}

}  // namespace

Hazards::Hazards(Machine& machine)
    : machine_(machine),
      flags_(machine),
      issued_(1, {{"", nullptr}, 0}),
      cores_(machine.cores.size()),
      global_(&pool_) {}

Hazards::CoreState& Hazards::StateOf(const Core& core) {
  CoreState& state = cores_[core.index];
  if (state.memories.empty()) {
    for (Clock& clock : state.clocks) clock.resize(cores_.size() * kAgentsPerCore);
    for (int space = 0; space < kSpaces; ++space) state.memories.emplace_back(&pool_);
  }
  return state;
}

// The scalar unit issues every instruction, so what it has waited for holds for all pipes from then on.
Clock& Hazards::ClockOf(const Core& core, Pipe pipe) {
  CoreState& state = StateOf(core);
  Clock& clock = state.clocks[static_cast<int>(pipe)];
  if (std::exchange(state.behind[static_cast<int>(pipe)], false)) Join(clock, state.clocks[0]);
  clock[Agent(core, kScalarLoads)] = state.last[kScalarLoads];
  return clock;
}

Clock Hazards::ClockAfter(const Core& core, Pipe pipe) {
  Clock clock = ClockOf(core, pipe);
  clock[Agent(core, pipe)] = StateOf(core).last[static_cast<int>(pipe)];
  return clock;
}

void Hazards::Execute(const Core& core, const Instruction& instruction) {
  CoreState& state = StateOf(core);
  const bool scalarLoad = instruction.pipe == Pipe::kS && !instruction.accesses.back().write;
  // Before the kernel's first instruction, CANN's code has nothing to spoil.
  if (instruction.generated && !state.started) return;
  if (!scalarLoad && !std::exchange(state.started, true) && !core.initialised) {
    machine_.Report("no InitSocState: without a TPipe, a kernel must call it before\n  " +
                        Describe(core, instruction.call),
                    &flags_);
  }
  const uint32_t pipe = scalarLoad ? kScalarLoads : static_cast<uint32_t>(instruction.pipe);
  const Ticket ticket = issued_.size();
  // The scalar unit keeps its own order, and the cube that of the terms of a sum with ten fractals or more.
  // A vector function is over when it returns. What happens within it is for FunctionHazards.
  const bool keepsOrder = instruction.pipe == Pipe::kS || instruction.function ||
                          (instruction.m / 16) * (instruction.n / 16) >= 10;
  issued_.push_back({instruction.call, Agent(core, pipe), keepsOrder,
                     std::ranges::any_of(instruction.accesses, &Access::atomic),
                     instruction.unitFlag != UnitFlag::kOff});
  Clock& clock = ClockOf(core, instruction.pipe);
  if (issued_.back().hasUnitFlag)
    state.sums.ForEachAwaited(instruction, [&](const Clock& sum) { Join(clock, sum); });
  for (const Access& access : instruction.accesses) Check(core, instruction, access, clock);
  if (!padding_.empty()) PassPaddingOn(core, instruction);
  state.last[pipe] = ticket;
  if (instruction.pipe == Pipe::kM && instruction.unitFlag == UnitFlag::kFlip)
    state.sums.Add(instruction, ClockAfter(core, Pipe::kM));
}

void Hazards::Check(const Core& core, const Instruction& instruction, const Access& access,
                    const Clock& clock) {
  const View& view = access.view;
  const bool global = view.space == Space::kGm;
  bool initialised = false;
  if (global) {
    bool writable = false;
    for (const Region& region : machine_.launch.regions) {
      if (region.begin >= access.End() || view.address >= region.end) continue;
      writable |= region.writable;
      initialised |= region.initialised;
    }
    if (!writable) return;
    if (access.write && instruction.pipe == Pipe::kS)
      CheckCacheLine(core, instruction.call, view.address, clock);
  }

  const Ticket ticket = issued_.size() - 1;
  const uint32_t agent = issued_[ticket].agent;
  const uint32_t ownPipe = Agent(core, instruction.pipe);
  // A cleared unit flag shows that a Fixpipe has read L0C, and not that its results have arrived.
  const bool awaitsUnitFlag = view.space == Space::kL0C && issued_[ticket].hasUnitFlag;
  // The vendor promises no order to a small product, even after a large one. With unit flags, CATLASS
  // relies on it where a small tile follows a large one through the Fixpipe.
  const bool isSmallProduct =
      instruction.pipe == Pipe::kM && !issued_[ticket].keepsOrder && !issued_[ticket].hasUnitFlag;
  const auto done = [&](Ticket earlier) {
    return earlier == ticket || Done(earlier, clock) ||
           (awaitsUnitFlag && issued_[earlier].hasUnitFlag && issued_[earlier].agent != ownPipe) ||
           (issued_[earlier].keepsOrder && issued_[earlier].agent == ownPipe && !isSmallProduct);
  };

  const Core& owner = access.owner ? *access.owner : core;
  Shadow& shadow = global ? global_ : StateOf(owner).memories[static_cast<int>(view.space)];
  const bool inPlace = std::ranges::any_of(instruction.accesses, [&](const Access& other) {
    return other.write && other.view.space == view.space && other.view.address < access.End() &&
           view.address < other.End();
  });
  const auto read = [&](uint64_t address, uint64_t bytes, AccessRecord& record) {
    if (!done(record.writer)) {
      ReportPair(core, instruction, access, address, record.writer, true);
    } else if (!record.defined && !initialised) {
      if (instruction.move) {
        padding_.emplace_back(address, bytes);
      } else if (record.writer != 0 || !WasStoredByPointer(machine_, view.space, address, bytes)) {
        ReportUndefined(core, instruction.call, view.space, address, record.writer);
      }
    } else if (global) {
      CheckCoherence(core, instruction, access, address, record.writer, clock);
    }
    const auto otherKind = [&](Ticket earlier) { return global && issued_[earlier].atomic != access.atomic; };
    for (Ticket earlier : record.readers) {
      if (otherKind(earlier) && !done(earlier))
        ReportPair(core, instruction, access, address, earlier, !access.atomic);
    }
    // Whatever waits for this read has also waited for those that it covers. Its own write waits for none.
    const auto covered = [&](Ticket earlier) {
      if (otherKind(earlier)) return false;
      return (issued_[earlier].agent == agent && !inPlace && !instruction.function) || done(earlier);
    };
    std::erase_if(record.readers, covered);
    record.readers.push_back(ticket);
  };
  const auto write = [&](uint64_t address, AccessRecord& record) {
    if (!done(record.writer)) {
      ReportPair(core, instruction, access, address, record.writer, true);
    } else if (global) {
      CheckCoherence(core, instruction, access, address, record.writer, clock);
    }
    for (Ticket reader : record.readers) {
      if (!done(reader))
        ReportPair(core, instruction, access, address, reader, global && issued_[reader].atomic);
    }
  };
  access.ForEachRun([&](uint64_t address, uint64_t bytes) {
    access.write && !access.atomic ? shadow.Write(address, address + bytes, ticket, access.defined, write)
                                   : shadow.Read(address, address + bytes, read);
  });
  if (global && instruction.pipe == Pipe::kS) {
    ScalarCache& cache = StateOf(core).cache;
    cache.Load(view.address, ticket);
    if (access.write) cache.Store(view.address, ticket);
  }
}

// A load to L0 takes only whole fractals, so the padding of an edge fractal may hold anything. It stays
// undefined in L0, where no product may use it: the vendor says that a NaN can make Mmad fail.
void Hazards::PassPaddingOn(const Core& core, const Instruction& load) {
  const Access &source = load.accesses.front(), &target = load.accesses.back();
  std::vector<Shadow>& memories = StateOf(core).memories;
  source.ForEachRun([&](uint64_t address, uint64_t bytes) {
    for (uint64_t at = address; at < address + bytes; at += kFractalBytes) {
      if (memories[static_cast<int>(Space::kL1)].Unwritten(at, at + kFractalBytes).second == kFractalBytes)
        ReportUndefined(core, load.call, Space::kL1, at, 0);
    }
  });

  std::vector<uint8_t> from(source.End() - source.view.address), to(target.End() - target.view.address);
  for (const auto& [address, bytes] : padding_) std::fill_n(&from[address - source.view.address], bytes, 1);
  padding_.clear();
  (*load.move)(to.data(), from.data());
  const auto addressOf = [&](auto byte) { return target.view.address + (byte - to.begin()); };
  for (auto first = std::ranges::find(to, 1); first != to.end();) {
    const auto last = std::find(first, to.end(), 0);
    memories[static_cast<int>(target.view.space)].Write(addressOf(first), addressOf(last), issued_.size() - 1,
                                                        false, [](uint64_t, AccessRecord&) {});
    first = std::find(last, to.end(), 1);
  }
}

void Hazards::ReportUndefined(const Core& core, const Call& call, Space space, uint64_t address,
                              Ticket writer) {
  if (machine_.HasReported(call.site, nullptr)) return;
  const std::string cause =
      writer ? " holds no defined value\n  left so by " + Describe(core, issued_[writer].call)
             : " was never written";
  machine_.Report(
      "uninitialised: " + machine_.Describe(space, address) + cause + "\n  read by " + Describe(core, call),
      call.site);
}

bool Hazards::WrittenBack(Ticket store, const Clock& clock) const {
  const auto refresh = writeBacks_.find(store);
  return refresh != writeBacks_.end() && Done(refresh->second, clock);
}

// A scalar store stays in its core's cache, which later writes back the whole line.
void Hazards::CheckCacheLine(const Core& core, const Call& call, uint64_t address, const Clock& clock) {
  const Ticket last = std::exchange(lastStores_[address / ScalarCache::kLineBytes], issued_.size() - 1);
  const Issued& first = issued_[last];
  const Core& other = machine_.cores[first.agent / kAgentsPerCore];
  if (last == 0 || &other == &core || WrittenBack(last, clock)) return;
  machine_.Report("race between cores: scalar stores share the cache line of " +
                      machine_.Describe(Space::kGm, address) + "\n  written by " +
                      Describe(other, first.call) + "\n  written by " + Describe(core, call),
                  call.site, first.call.site);
}

// An access to global memory that is ordered after `writer` may still miss it, if either one is scalar.
void Hazards::CheckCoherence(const Core& core, const Instruction& instruction, const Access& access,
                             uint64_t address, Ticket writer, const Clock& clock) {
  const Issued& first = issued_[writer];
  const Core& other = machine_.cores[first.agent / kAgentsPerCore];
  const bool wasScalar = first.agent == Agent(other, Pipe::kS), isScalar = instruction.pipe == Pipe::kS;
  if (writer == 0 || (wasScalar && isScalar && &other == &core)) return;
  ScalarCache& cache = StateOf(core).cache;
  const char* side = nullptr;
  if (wasScalar && !WrittenBack(writer, clock)) {
    side = "writer";
  } else if (isScalar && !access.write) {
    // The vendor asks for a refresh wherever another core wrote, whether or not the line was seen before.
    const bool mayBeOld = &other != &core ? !cache.RefreshedAfter(address, first.agent, writer)
                                          : cache.LoadedBefore(address, writer);
    if (mayBeOld) side = "reader";
  }
  if (!side || machine_.HasReported(instruction.call.site, first.call.site)) return;
  machine_.Report(
      Format("stale cache: the %s needs DataCacheCleanAndInvalid between two accesses to ", side) +
          machine_.Describe(Space::kGm, address) + "\n  written by " + Describe(other, first.call) +
          (access.write ? "\n  written by " : "\n  read by ") + Describe(core, instruction.call),
      instruction.call.site, first.call.site);
}

void Hazards::Refresh(const Core& core, const Call& call, std::optional<uint64_t> address) {
  const Ticket ticket = issued_.size();
  issued_.push_back({call, Agent(core, kScalarLoads)});
  CoreState& state = StateOf(core);
  for (Ticket store : state.cache.Refresh(address, ClockOf(core, Pipe::kS))) writeBacks_[store] = ticket;
  state.last[kScalarLoads] = ticket;
}

void Hazards::Finish() {
  // The vendor asks for this barrier of every kernel. A TPipe's destructor has it.
  for (const Core& core : machine_.cores) {
    const CoreState& state = cores_[core.index];
    Ticket last = 0;
    for (int pipe = 1; pipe < kPipes; ++pipe) {
      if (state.last[pipe] && !Done(state.last[pipe], state.clocks[0]))
        last = std::max(last, state.last[pipe]);
    }
    if (last == 0) continue;
    machine_.Report("unfinished: the kernel ends without PipeBarrier<PIPE_ALL> after\n  " +
                        Describe(core, issued_[last].call),
                    this);
  }
  for (const Region& region : machine_.launch.regions) {
    if (region.initialised || region.begin == reinterpret_cast<uint64_t>(machine_.launch.userWorkspace))
      continue;
    const auto [first, bytes] = global_.Unwritten(region.begin, region.end);
    // An output that is left alone may be meant for another mode of the operator. It stays NaN.
    if (bytes == 0 || bytes == region.end - region.begin) continue;
    machine_.Report(Format("unwritten output: nothing writes %lu of its %lu bytes, from ", bytes,
                           region.end - region.begin) +
                        machine_.Describe(Space::kGm, first),
                    &region);
  }
}

void Hazards::ReportPair(const Core& core, const Instruction& instruction, const Access& access,
                         uint64_t address, Ticket earlier, bool earlierWrote) {
  const Issued& first = issued_[earlier];
  if (machine_.HasReported(instruction.call.site, first.call.site)) return;
  const Core& other = machine_.cores[first.agent / kAgentsPerCore];
  const Pipe pipe = static_cast<Pipe>(first.agent % kAgentsPerCore % kScalarLoads);
  const std::string kind = &other != &core ? "race between cores"
                           : pipe == instruction.pipe
                               ? Format("missing barrier on pipe %s", NameOf(pipe))
                               : Format("missing event %s_%s", NameOf(pipe), NameOf(instruction.pipe));
  const auto verb = [](bool wrote) { return wrote ? "\n  written by " : "\n  read by "; };
  machine_.Report(kind + ": nothing orders two accesses to " + machine_.Describe(access.view.space, address) +
                      verb(earlierWrote) + Describe(other, first.call) + verb(access.write) +
                      Describe(core, instruction.call),
                  instruction.call.site, first.call.site);
}

void Hazards::Signal(const Core& core, const Call&, Pipe pipe, uint64_t signal, uint32_t waits) {
  signals_.try_emplace(signal, ClockAfter(core, pipe), waits);
}

void Hazards::SetFlag(const Core& core, const Call& call, Pipe pipe, const Flag& flag) {
  flags_.Set(core, call, pipe, flag, ClockAfter(core, pipe));
}

// The wait becomes a step of its pipe, so that a later set can show that it follows it.
void Hazards::WaitFlag(const Core& core, const Call& call, Pipe pipe, int id) {
  const uint32_t own = pipe == Pipe::kS ? kScalarLoads : static_cast<uint32_t>(pipe);
  const Moment moment{Agent(core, own), static_cast<Ticket>(issued_.size())};
  issued_.push_back({call, moment.agent});
  flags_.Wait(core, call, pipe, id, ClockOf(core, pipe), moment);
  StateOf(core).last[own] = moment.ticket;
}

void Hazards::Wait(const Core& core, const Call&, Pipe pipe, std::span<const uint64_t> signals) {
  Clock& clock = ClockOf(core, pipe);
  for (uint64_t signal : signals) {
    const auto raised = signals_.find(signal);
    Join(clock, raised->second.first);
    if (--raised->second.second == 0) signals_.erase(raised);
  }
  if (pipe == Pipe::kS) StateOf(core).behind.fill(true);
}

void Hazards::Barrier(const Core& core, const Call&, Pipe pipe) {
  CoreState& state = StateOf(core);
  if (pipe != Pipe::kAll) {
    ClockOf(core, pipe)[Agent(core, pipe)] = state.last[static_cast<int>(pipe)];
    return;
  }
  Clock& scalar = state.clocks[0];
  for (uint32_t each = 0; each < kPipes; ++each) Join(scalar, state.clocks[each]);
  for (uint32_t each = 0; each < kPipes; ++each) scalar[Agent(core, each)] = state.last[each];
  state.behind.fill(true);
}

}  // namespace twin
