// Events between the pipes of a core, and flags between cores.
#include <algorithm>

#include "machine.h"
#include "mutation.h"
#include "others/units.h"
#include "wrapper.h"

namespace twin {
namespace {

using mutation::Fate;
using mutation::FateOf;

constexpr int kFirstReservedEvent = 6;
// Added to the id of the older of two sets of one event.
constexpr int kOlder = Core::kEventIds;
constexpr int kAllOfAKind = 0, kVectorPair = 1, kCubeAndVectors = 2;
// SyncAll's flags.
constexpr int kCubesFlag = 11, kVectorsToCubeFlag = 12, kCubeToVectorsFlag = 13, kVectorsFlag = 14;
// On A3, CANN's wrapper around a mixed kernel sets it.
constexpr int kWrapperFlag = 15;

RaisedSignal Raise(const Call& call, Pipe pipe, uint32_t waits) {
  Machine& machine = Machine::Running();
  const uint64_t signal = machine.NewSignal();
  for (Observer* observer : machine.Observers())
    observer->Signal(machine.Current(), call, pipe, signal, waits);
  return {signal, call, &machine.Current()};
}

void Await(const Call& call, Pipe pipe, std::span<const uint64_t> signals) {
  if (FateOf(call) == Fate::kIdle) return;
  Machine& machine = Machine::Running();
  for (Observer* observer : machine.Observers()) observer->Wait(machine.Current(), call, pipe, signals);
}

void CheckEvent(const Call& call, Pipe from, Pipe to, int32_t id) {
  Machine& machine = Machine::Running();
  machine.RequirePipe(call, from);
  machine.RequirePipe(call, to);
  if (machine.Current().cube && (from == Pipe::kS || to == Pipe::kS)) {
    Refuse(call, "wrong kind of core: a cube core has no events with pipe S");
  }
  RequireRange(call, "the event id", id, 0, Core::kEventIds - 1);
  if (id >= kFirstReservedEvent && !machine.Current().mayUseReservedEvents)
    Refuse(call, "reserved event: ids 6 and 7 belong to the system");
}

void RaiseFlag(const Call& call, int mode, Pipe pipe, int id) {
  if (FateOf(call) == Fate::kDropped) return;
  Machine& machine = Machine::Running();
  const Launch& launch = machine.launch;
  Core& self = machine.Current();
  RequireRange(call, "modeId", mode, kAllOfAKind, kCubeAndVectors);
  RequireRange(call, "flagId", id, 0, Core::kFlagIds - 1);
  if (pipe == Pipe::kS || pipe == Pipe::kAll) Refuse(call, "a flag cannot be set on PIPE_%s", NameOf(pipe));
  machine.RequirePipe(call, pipe);
  if (launch.kernel.type < (mode == kAllOfAKind ? KERNEL_TYPE_MIX_AIV_1_0 : KERNEL_TYPE_MIX_AIC_1_1)) {
    Refuse(call, "flags of mode %d need a MIX kernel type with those cores", mode);
  }
  if (mode == kVectorPair && self.cube) Refuse(call, "wrong kind of core: mode 1 is for vector cores");
  if (mode == kAllOfAKind && !launch.batchSchedule) {
    machine.Report(
        "a barrier over all cores can deadlock beside another stream without SetScheduleMode(1)\n  " +
            Describe(self, call),
        call.site);
  }

  std::vector<Core*> senders, receivers;
  for (Core& core : machine.cores) {
    if (mode != kAllOfAKind && core.block != self.block) continue;
    if (core.cube == self.cube) senders.push_back(&core);
    if ((core.cube == self.cube) != (mode == kCubeAndVectors)) receivers.push_back(&core);
  }
  if (senders.size() > (self.cube ? launch.chip.cubeCores : launch.chip.vectorCores)) {
    Refuse(call, "deadlock: a barrier over %zu cores, more than the chip runs at once", senders.size());
  }
  const std::pair flag(mode, id);
  self.offered[flag].push_back(Raise(call, pipe, receivers.size()));
  size_t count = self.offered[flag].size();
  if (std::ranges::none_of(senders, [&](Core* core) { return core->offered[flag].empty(); })) {
    std::vector<RaisedSignal> all;
    for (Core* core : senders) {
      all.push_back(core->offered[flag].front());
      core->offered[flag].pop_front();
    }
    for (Core* core : receivers) {
      core->arrived[id].push_back(all);
      count = std::max(count, core->arrived[id].size());
    }
  }
  if (count > Core::kMaxFlagCount) Refuse(call, "%s", CounterOverflow(id).c_str());
  for (Observer* observer : machine.Observers())
    observer->SetFlag(self, call, pipe, {id, mode, senders, receivers});
}

// Within one launch, flags 11 to 14 are either SyncAll's or the kernel's own.
void ClaimSyncAllFlags(const Call& call, bool forSyncAll) {
  std::optional<bool>& owner = Machine::Running().syncAllHasItsFlags;
  if (owner.value_or(forSyncAll) != forSyncAll) Refuse(call, "reserved flag: SyncAll takes flags 11 to 14");
  owner = forSyncAll;
}

}  // namespace

void SetEvent(const Call& call, Pipe from, Pipe to, int32_t id) {
  if (FateOf(call) == Fate::kDropped) return;
  CheckEvent(call, from, to, id);
  Core& core = Machine::Running().Current();
  const auto [earlier, fresh] = core.events.try_emplace({from, to, id}, Raise(call, from, 1));
  if (!fresh) {
    Refuse(call, "reused event: %s_%s %d is set again before a wait\n  %s", NameOf(from), NameOf(to), id,
           Describe(core, earlier->second.call).c_str());
  }
}

void CountEventTwice(Pipe from, Pipe to, int32_t id) {
  auto& events = Machine::Running().Current().events;
  if (const auto raised = events.find({from, to, id}); raised != events.end()) {
    if (events.try_emplace({from, to, kOlder + id}, raised->second).second) events.erase(raised);
  }
}

void WaitEvent(const Call& call, Pipe from, Pipe to, int32_t id) {
  if (FateOf(call) == Fate::kDropped) return;
  CheckEvent(call, from, to, id);
  auto& events = Machine::Running().Current().events;
  auto raised = events.extract({from, to, kOlder + id});
  raised ? CountEventTwice(from, to, id) : void(raised = events.extract({from, to, id}));
  if (!raised)
    Refuse(call, "unpaired event: nothing has set %s_%s %d, so the core would hang", NameOf(from), NameOf(to),
           id);
  Await(call, to, {&raised.mapped().signal, 1});
}

void Barrier(const Call& call, Pipe pipe) {
  if (FateOf(call) == Fate::kDropped) return;
  Machine& machine = Machine::Running();
  if (pipe == Pipe::kS) Refuse(call, "there is no barrier on PIPE_S");
  machine.RequirePipe(call, pipe);
  for (Observer* observer : machine.Observers()) observer->Barrier(machine.Current(), call, pipe);
}

void SetCrossCore(const Call& call, int mode, Pipe pipe, int id) {
  if (id == kWrapperFlag && ClearsWorkspace(Machine::Running().launch.kernel))
    Refuse(call, "reserved flag: CANN sets flag %d around a mixed kernel", id);
  if (id >= kCubesFlag && id <= kVectorsFlag) ClaimSyncAllFlags(call, false);
  RaiseFlag(call, mode, pipe, id);
}

void WaitCrossCore(const Call& call, Pipe pipe, int id) {
  if (FateOf(call) == Fate::kDropped) return;
  Machine& machine = Machine::Running();
  Core& core = machine.Current();
  RequireRange(call, "flagId", id, 0, Core::kFlagIds - 1);
  if (!machine.launch.chip.crossCoreWaitPerPipe) pipe = Pipe::kS;
  if (pipe == Pipe::kAll) Refuse(call, "a flag cannot be awaited on PIPE_ALL");
  machine.RequirePipe(call, pipe);
  auto& queue = core.arrived[id];
  if (queue.empty()) {
    core.waitingFor = {call, id};
    core.seat->fiber.Yield();
    core.waitingFor.reset();
  }
  std::vector<uint64_t> signals;
  for (const RaisedSignal& raised : queue.front()) signals.push_back(raised.signal);
  queue.pop_front();
  for (Observer* observer : machine.Observers()) observer->WaitFlag(core, call, pipe, id);
  Await(call, pipe, signals);
}

// The vector cores meet at their cube core, the cube cores meet, and each releases its vector cores.
void SyncAllCores(const Call& call, bool vectorOnly) {
  ClaimSyncAllFlags(call, true);
  Barrier(call, Pipe::kAll);
  if (vectorOnly) {
    if (OnCube()) Refuse(call, "wrong kind of core: SyncAll<true> is for vector cores");
    RaiseFlag(call, kAllOfAKind, Pipe::kMte3, kVectorsFlag);
    WaitCrossCore(call, Pipe::kS, kVectorsFlag);
  } else if (OnCube()) {
    WaitCrossCore(call, Pipe::kS, kVectorsToCubeFlag);
    RaiseFlag(call, kAllOfAKind, Pipe::kFix, kCubesFlag);
    WaitCrossCore(call, Pipe::kS, kCubesFlag);
    const Pipe last = Machine::Running().launch.chip.l1ToGm ? Pipe::kMte3 : Pipe::kFix;
    RaiseFlag(call, kCubeAndVectors, last, kCubeToVectorsFlag);
  } else {
    RaiseFlag(call, kCubeAndVectors, Pipe::kMte3, kVectorsToCubeFlag);
    WaitCrossCore(call, Pipe::kS, kCubeToVectorsFlag);
  }
}

}  // namespace twin
