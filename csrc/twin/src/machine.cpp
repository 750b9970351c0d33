#include "machine.h"

#include <algorithm>
#include <cstring>

#include "auto_sync.h"
#include "mutation.h"
#include "wrapper.h"

namespace twin {
namespace {

// All ones: NaN in every floating-point type.
constexpr uint8_t kFresh = 0xFF;
constexpr size_t kMaxReports = 20;

std::vector<std::unique_ptr<Seat>> freeSeats;

// Cube and vector cores in a block.
std::pair<int, int> BlockShape(KernelMetaType type) {
  switch (type) {
    case KERNEL_TYPE_MIX_AIC_1_2:
      return {1, 2};
    case KERNEL_TYPE_MIX_AIC_1_1:
      return {1, 1};
    case KERNEL_TYPE_AIC_ONLY:
    case KERNEL_TYPE_MIX_AIC_1_0:
      return {1, 0};
    default:
      return {0, 1};
  }
}

}  // namespace

Access::Access(const View& view, bool write, uint64_t bytesIn, uint64_t innerIn, uint64_t innerStrideIn,
               uint64_t outerIn, uint64_t outerStrideIn)
    : view(view),
      write(write),
      bytes(bytesIn),
      inner(innerIn),
      innerStride(innerStrideIn),
      outer(outerIn),
      outerStride(outerStrideIn) {
  for (int level = 0; level < 2; ++level) {
    if (inner > 1 && innerStride > bytes) break;
    bytes += (inner - 1) * innerStride;
    inner = std::exchange(outer, 1);
    innerStride = std::exchange(outerStride, 0);
  }
  if (outerStride == 0) outer = 1;
}

Machine::Machine(const Launch& launch, bool computes) : launch(launch), computes_(computes) {
  const auto [cubes, vectors] = BlockShape(launch.kernel.type);
  for (int64_t block = 0; block < launch.blocks; ++block) {
    if (cubes) cores.push_back({static_cast<int>(cores.size()), true, block, 0, block});
    for (int sub = 0; sub < vectors; ++sub) {
      cores.push_back({static_cast<int>(cores.size()), false, block, sub, block * vectors + sub});
    }
  }
  if (launch.autoSync) Observe(*(autoSync_ = std::make_unique<AutoSync>(*this)));
  running_ = this;
}

Machine::~Machine() {
  for (Core& core : cores) {
    if (core.seat) Unseat(core);
  }
  running_ = nullptr;
}

std::vector<std::string> Machine::Run() {
  for (const Region& region : launch.regions) {
    if (computes_ && !region.initialised) {
      std::memset(reinterpret_cast<void*>(region.begin), kFresh, region.end - region.begin);
    }
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (Core& core : cores) {
      if (core.ended || (core.waitingFor && core.arrived[core.waitingFor->second].empty())) continue;
      if (!core.seat) Seat(core);
      current_ = &core;
      core.ended = core.seat->fiber.Resume();
      if (stopped_) return reports_;
      if (core.ended) Unseat(core);
      moved = true;
    }
  }
  const bool deadlocked = std::ranges::any_of(cores, [](const Core& core) { return !core.ended; });
  for (const Core& core : cores) {
    if (!deadlocked) {
      ReportLeftovers(core);
    } else if (!core.ended) {
      const auto& [call, id] = *core.waitingFor;
      Report(Format("deadlock: no core will complete flag %d for\n  ", id) + twin::Describe(core, call),
             call.site);
    }
  }
  if (!deadlocked) std::ranges::for_each(observers_, &Observer::Finish);
  return reports_;
}

// A flag that stays set would let the next kernel's wait pass too early, and a mode would change its results.
void Machine::ReportLeftovers(const Core& core) {
  if (const std::optional<Call>& call = core.letCastsSaturate)
    Report("unpaired mode: no ResetCtrlSpr follows\n  " + twin::Describe(core, *call), call->site);
  if (const std::optional<Call>& call = core.modes.counter)
    Report("unpaired mode: no SetMaskNorm follows\n  " + twin::Describe(core, *call), call->site);
  if (const auto& atomic = core.modes.atomic)
    Report("unpaired mode: no DisableDmaAtomic follows\n  " + twin::Describe(core, atomic->call),
           atomic->call.site);
  if (const std::optional<Call>& call = core.cubeState.enabledHf32)
    Report("unpaired mode: nothing disables HF32 after\n  " + twin::Describe(core, *call), call->site);
  for (const auto& [fractal, call] : core.cubeState.unitFlags)
    Report("unpaired unit flag: no Fixpipe with unitFlag 3 takes all of\n  " + twin::Describe(core, call),
           call.site);
  for (const auto& [event, raised] : core.events) {
    const auto [from, to, id] = event;
    Report(Format("unpaired event: nothing waits for %s_%s %d of\n  ", NameOf(from), NameOf(to), id) +
               twin::Describe(core, raised.call),
           raised.call.site);
  }
  for (const auto& [flag, queue] : core.offered) {
    if (queue.empty()) continue;
    Report(Format("unpaired flag: the other cores never set flag %d to match\n  ", flag.second) +
               twin::Describe(core, queue.front().call),
           queue.front().call.site);
  }
  for (const auto& [id, queue] : core.arrived) {
    if (queue.empty()) continue;
    const RaisedSignal& raised = queue.front().front();
    Report(Format("unpaired flag: %s never waits for flag %d of\n  ", core.Name().c_str(), id) +
               twin::Describe(*raised.core, raised.call),
           raised.call.site);
  }
}

void Machine::Seat(Core& core) {
  if (freeSeats.empty()) freeSeats.push_back(std::make_unique<twin::Seat>());
  core.seat = std::move(freeSeats.back());
  freeSeats.pop_back();
  core.seat->fiber.Start(RunWrapped);
}

void Machine::Unseat(Core& core) {
  for (int space = 0; space < kSpaces; ++space) {
    std::fill_n(core.seat->memory[space].begin(), std::exchange(core.seat->dirty[space], 0), kFresh);
  }
  freeSeats.push_back(std::move(core.seat));
}

uint8_t* Machine::Data(const View& view, Core* owner) {
  if (view.space == Space::kGm) return reinterpret_cast<uint8_t*>(view.address);
  Core& core = owner ? *owner : *current_;
  if (!core.seat) Seat(core);
  std::vector<uint8_t>& memory = core.seat->memory[static_cast<int>(view.space)];
  if (memory.empty()) memory.assign(std::max(kA3.Bytes(view.space), kA5.Bytes(view.space)), kFresh);
  return memory.data() + view.address;
}

void Machine::RequirePipe(const Call& call, Pipe pipe) {
  if (function.running) Refuse(call, "wrong scope: a vector function has only the register API");
  const bool cubeOnly = pipe == Pipe::kM || pipe == Pipe::kMte1 || pipe == Pipe::kFix;
  const bool vectorOnly = pipe == Pipe::kV || (pipe == Pipe::kMte3 && !launch.chip.l1ToGm);
  if (current_->cube ? vectorOnly : cubeOnly) {
    Refuse(call, "wrong kind of core: this one has no pipe %s", NameOf(pipe));
  }
}

// A3 keeps the UB's last 256 bytes only from kernels that use both kinds of core.
uint32_t Machine::Capacity(Space space) const {
  const bool whole = space == Space::kUb && launch.chip.architecture == kA3.architecture &&
                     launch.kernel.type < KERNEL_TYPE_MIX_AIC_1_1;
  return launch.chip.Bytes(space) + (whole ? 256 : 0);
}

void Machine::Order(const Call& call, Pipe from, Pipe to) {
  if (from == to) {
    for (Observer* observer : observers_) observer->Barrier(*current_, call, from);
    return;
  }
  const uint64_t signal = NewSignal();
  for (Observer* observer : observers_) {
    observer->Signal(*current_, call, from, signal, 1);
    observer->Wait(*current_, call, to, {&signal, 1});
  }
}

void Machine::CheckAccess(const Call& call, const Access& access) {
  const View& view = access.view;
  if (view.space == Space::kNone) Refuse(call, "a tensor has no memory");
  Core& owner = access.owner ? *access.owner : *current_;
  if (owner.ended) Refuse(call, "race between cores: %s has ended", owner.Name().c_str());
  if (view.space != Space::kGm && (view.space == Space::kUb) == owner.cube) {
    Refuse(call, "wrong kind of core: this one has no %s", NameOf(view.space));
  }
  if (view.address < view.begin || view.address > view.end || access.End() > view.end) {
    Refuse(call, "out of bounds: it %s bytes %ld to %ld of the %lu at %s", access.write ? "writes" : "reads",
           static_cast<int64_t>(view.address - view.begin), static_cast<int64_t>(access.End() - view.begin),
           view.end - view.begin, Describe(view.space, view.begin).c_str());
  }
  if (view.space != Space::kGm && access.End() > Capacity(view.space)) {
    Refuse(call, "overflow: it reaches byte %lu, and %s holds %u bytes", access.End(), NameOf(view.space),
           Capacity(view.space));
  }
  if (!access.write) return;
  if (view.space == Space::kGm) {
    const auto allows = [&](const Region& r) {
      return r.writable && r.begin <= view.address && access.End() <= r.end;
    };
    if (std::ranges::none_of(launch.regions, allows)) {
      Refuse(call, "it writes %s, which is only an input", Describe(view.space, view.address).c_str());
    }
  } else if (computes_ || view.type == DType::kInt64) {
    Data(view, &owner);
    uint64_t& dirty = owner.seat->dirty[static_cast<int>(view.space)];
    dirty = std::max(dirty, access.End());
  }
}

bool Machine::Issue(const Instruction& instruction) {
  if (!instruction.function) RequirePipe(instruction.call, instruction.pipe);
  for (const Access& access : instruction.accesses) {
    if (access.view.type == DType::kInt4 && instruction.pipe != Pipe::kM)
      Refuse(instruction.call, "dtype int4b_t: the twin runs it only in Mmad, so move it as bytes");
    CheckAccess(instruction.call, access);
  }
  if (current_->modes.atomic && instruction.pipe == Pipe::kFix &&
      instruction.accesses.back().view.space == Space::kGm)
    Refuse(instruction.call, "the twin runs atomic modes only for DataCopy and DataCopyPad");
  if (instruction.pipe != Pipe::kS || instruction.accesses.back().write) current_->polls = 0;
  if (autoSync_) autoSync_->Insert(*current_, instruction);
  for (Observer* observer : observers_) observer->Execute(*current_, instruction);
  return computes_;
}

std::string Machine::Describe(Space space, uint64_t address) const {
  if (space != Space::kGm) return Format("%s+%lu", NameOf(space), address);
  for (const Region& region : launch.regions) {
    if (region.begin <= address && address < region.end)
      return Format("%s+%lu", region.name.c_str(), address - region.begin);
  }
  return "an address outside every tensor";
}

void Machine::Report(const std::string& text, const void* site, const void* otherSite) {
  if (reported_.emplace(site, otherSite).second && reports_.size() < kMaxReports) reports_.push_back(text);
  stopped_ |= mutation::Active();
}

void Machine::Stop(const std::string& text) {
  reports_.push_back(text);
  stopped_ = true;
  current_->seat->fiber.Yield();
  __builtin_unreachable();
}

bool OnCube() { return Machine::Running().Current().cube; }
int64_t BlockIndex() { return Machine::Running().Current().blockIndex; }
int64_t BlockCount() { return Machine::Running().launch.blocks; }
int64_t SubBlockIndex() { return Machine::Running().Current().subBlock; }
int64_t SubBlockCount() { return OnCube() ? 1 : BlockShape(Machine::Running().launch.kernel.type).second; }
uint64_t TilingKey() { return Machine::Running().launch.kernel.tilingKey; }
uint8_t* UserWorkspace() { return Machine::Running().launch.userWorkspace; }

void InitialiseCore() {
  Core& core = Machine::Running().Current();
  core.initialised = true;
  core.letCastsSaturate.reset();
  core.modes.mask = Modes().mask;
  core.modes.counter.reset();
  core.modes.atomic.reset();
  // A3 clears the left feature map, and A5 the register that holds the modes.
  if (Machine::Running().launch.chip.architecture == kA3.architecture) {
    core.cubeState.featureMapRows[0] = 0;
  } else {
    core.cubeState.enabledHf32.reset();
    core.cubeState.rowMajor = false;
  }
}

}  // namespace twin
