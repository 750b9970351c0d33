#include "recorder.h"

#include <algorithm>
#include <cmath>

#include "function_cost.h"
#include "vector_cost.h"

namespace twin::model {
namespace {

constexpr uint64_t kTensorAlignment = 512;
constexpr std::string_view kReadsTiling = "GET_TILING_DATA";

// Sixty-four bits tell a launch's few thousand steps apart.
class Key {
 public:
  Key(Step::Kind kind, const Call& call, Pipe pipe) {
    Add(reinterpret_cast<uint64_t>(call.site), kind << 8 | static_cast<int>(pipe));
  }
  template <typename... Values>
  Key& Add(Values... values) {
    ((hash_ = (hash_ ^ static_cast<uint64_t>(values)) * 0x9E3779B97F4A7C15, hash_ ^= hash_ >> 32), ...);
    return *this;
  }
  operator uint64_t() const { return hash_; }

 private:
  uint64_t hash_ = 1;
};

double Fractions(double size, double part) { return std::ceil(size / part); }

}  // namespace

Recorder::Recorder(const Machine& machine, const Constants& constants)
    : constants_(constants), scalarCaches_(machine.cores.size()), isSetUp_(machine.cores.size()) {
  for (const Core& core : machine.cores) program.cores.push_back({core.cube, {}});

  std::vector<Region> regions = machine.launch.regions;
  const uint64_t workspace = reinterpret_cast<uint64_t>(machine.launch.userWorkspace);
  std::ranges::sort(regions, {}, [&](const Region& r) { return std::pair(r.begin == workspace, r.begin); });
  if (workspace && machine.launch.systemWorkspace) regions.back().begin -= kSystemWorkspaceBytes;
  for (const Region& region : regions) {
    Allocation* last = allocations_.empty() ? nullptr : &allocations_.back();
    if (!last || region.begin < last->begin || region.begin >= last->end)
      last = &allocations_.emplace_back(region.begin, region.end, 0);
    last->end = std::max(last->end, region.end);
  }
  // In the order of the operands. That of the host's addresses changes from run to run, and would decide
  // which lines meet in the scalar cache.
  const auto firstOperand = [&](const Allocation& each) {
    const auto inside = [&](const Region& r) { return each.begin <= r.begin && r.begin < each.end; };
    return std::ranges::find_if(machine.launch.regions, inside);
  };
  std::ranges::stable_sort(allocations_.begin(), allocations_.end() - (workspace != 0), {}, firstOperand);
  for (Allocation& each : allocations_) {
    each.deviceAddress = (program.end + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
    program.end = each.deviceAddress + each.end - each.begin;
  }
  program.workspaceBegin = workspace ? allocations_.back().deviceAddress : program.end;
}

uint64_t Recorder::DeviceAddress(uint64_t host) const {
  const auto holds = [&](const Allocation& each) { return each.begin <= host && host < each.end; };
  const auto found = std::ranges::find_if(allocations_, holds);
  return found == allocations_.end() ? 0 : found->deviceAddress + host - found->begin;
}

template <typename Make>
void Recorder::Append(const Core& core, uint64_t key, Make make) {
  const auto [entry, fresh] = stepNumbers_.try_emplace(key, program.steps.size());
  if (fresh) program.steps.push_back(make());
  program.cores[core.index].words.push_back(entry->second);
}

bool Recorder::MissesScalarCache(const Core& core, uint64_t address) {
  std::vector<uint64_t>& cache = scalarCaches_[core.index];
  cache.resize(kScalarLines, UINT64_MAX);
  const uint64_t line = address / kScalarLineBytes;
  return std::exchange(cache[line % kScalarLines], line) != line;
}

void Recorder::SetUp(const Core& core, const Call& call) {
  if (isSetUp_[core.index] || !constants_.operatorSetUp) return;
  isSetUp_[core.index] = true;
  Append(core, Key(Step::kWork, call, Pipe::kS).Add(core.cube),
         [&] { return Step{Step::kWork, Pipe::kS, call, constants_.operatorSetUp}; });
}

void Recorder::Execute(const Core& core, const Instruction& instruction) {
  if (instruction.generated && instruction.call.name == kReadsTiling) SetUp(core, instruction.call);
  if (instruction.function) return;
  instruction.unitFlag == UnitFlag::kOff ? Record(core, instruction) : RecordWithUnitFlag(core, instruction);
}

// Mmad and Fixpipe then overlap: the second starts after the first has started, and ends after it has ended.
// If they go through L0C in different orders, the second is taken to start after the end.
void Recorder::RecordWithUnitFlag(const Core& core, const Instruction& instruction) {
  const auto append = [&](Step::Kind kind, uint64_t signal) {
    Append(core, Key(kind, instruction.call, instruction.pipe), [&] {
      const double latency = instruction.pipe == Pipe::kFix ? constants_.cubeLatency : 0;
      return Step{.kind = kind,
                  .pipe = instruction.pipe,
                  .call = instruction.call,
                  .latency = latency,
                  .count = 1,
                  .unitFlag = true};
    });
    program.cores[core.index].words.push_back(signal);
    program.signals = std::max(program.signals, signal + 1);
  };
  Machine& machine = Machine::Running();
  Handovers<Flip>& flips = flips_[core.index];
  const Flip own{machine.NewSignal(), machine.NewSignal(), instruction.rowMajor};
  flips.ForEachAwaited(instruction, [&](const Flip& other) {
    append(Step::kWait, other.rowMajor == own.rowMajor ? other.start : other.end);
  });
  append(Step::kSignal, own.start);
  Record(core, instruction);
  if (instruction.unitFlag != UnitFlag::kFlip) return;
  flips.ForEachAwaited(instruction, [&](const Flip& other) { append(Step::kWait, other.end); });
  append(Step::kSignal, own.end);
  flips.Add(instruction, own);
}

void Recorder::Record(const Core& core, const Instruction& instruction) {
  const Access* global = nullptr;
  Key key(Step::kWork, instruction.call, instruction.pipe);
  key.Add(core.cube, instruction.repeats, instruction.lanes, instruction.m, instruction.n, instruction.k,
          instruction.hf32);
  for (const Operand& operand : instruction.operands) {
    key.Add(operand.view.address, operand.blockStride, operand.repeatStride, operand.view.type);
  }
  if (instruction.operands.empty()) {
    for (const Access& access : instruction.accesses) {
      key.Add(access.view.space, access.view.type, access.bytes, access.inner, access.innerStride,
              access.outer, access.outerStride);
      if (access.view.space == Space::kGm) global = &access;
    }
  }
  const uint64_t address = global ? DeviceAddress(global->view.address) : 0;
  if (global && instruction.pipe == Pipe::kS && !MissesScalarCache(core, address)) global = nullptr;

  Append(core, key.Add(global != nullptr), [&] { return Price(core, instruction, global); });
  if (!global) return;
  std::deque<uint32_t>& words = program.cores[core.index].words;
  words.push_back(address >> 32);
  words.push_back(address);
}

void Recorder::Return(const Core& core, const Call& call, const Function& function) {
  Key key(Step::kWork, call, Pipe::kV);
  for (const RegisterStep& step : function.steps) {
    const auto [a, b, c, d] = step.sources;
    key.Add(reinterpret_cast<uint64_t>(step.call.site), uint64_t{a} << 32 | b, uint64_t{c} << 32 | d,
            step.bankDepth);
  }
  Append(core, key, [&] { return Step{Step::kWork, Pipe::kV, call, CostOfFunction(function, constants_)}; });
}

Step Recorder::Price(const Core& core, const Instruction& instruction, const Access* global) const {
  const Constants& c = constants_;
  Step step{global ? Step::kTransfer : Step::kWork, instruction.pipe, instruction.call};
  const Access* target = instruction.accesses.empty() ? nullptr : &instruction.accesses.back();
  const double bytes = target ? target->TotalBytes() : 0;
  if (global) {
    step.global = *global;
    // A copy takes its rows one by one, even where they touch: the times of [gating] grow with their number.
    const bool isCopy = instruction.pipe == Pipe::kMte2 || instruction.pipe == Pipe::kMte3;
    step.count = isCopy ? instruction.repeats : global->inner * global->outer;
  }
  switch (instruction.pipe) {
    case Pipe::kV: {
      const VectorCost cost = CostOfVector(instruction, c);
      step.cycles = cost.cycles;
      step.conflicts = cost.conflicts;
      step.latency = cost.latency;
      break;
    }
    case Pipe::kM: {
      // A fractal is 32 bytes deep, and takes one cycle unless it holds float32.
      const bool isFloat = instruction.accesses.front().view.type == DType::kFloat;
      const double floatDepth = c.floatDepth * (instruction.hf32 ? 2 : 1);
      step.cycles =
          c.cubeStartup + instruction.repeats * (isFloat ? kBlockBytes / sizeof(float) / floatDepth : 1);
      step.latency = c.cubeLatency;
      break;
    }
    case Pipe::kMte1:
      step.cycles =
          c.loadStartup + Fractions(bytes, target->view.space == Space::kL0B ? c.l1ToL0B : c.l1ToL0A);
      step.latency = c.loadLatency;
      break;
    case Pipe::kFix:
      // Two UBs share the rate.
      step.cycles = c.fixpipeStartup + Fractions(bytes * (instruction.accesses.size() - 1), c.fromL0C);
      step.latency = c.fixpipeLatency;
      break;
    case Pipe::kS:
      step.cycles = c.scalarAccess;
      break;
    default:
      step.cycles = c.transferStartup +
                    (global ? 0 : Fractions(bytes, instruction.pipe == Pipe::kMte3 ? c.ubToL1 : c.fromL0C));
      step.latency = global ? 0 : c.loadLatency;
  }
  return step;
}

void Recorder::Signal(const Core& core, const Call& call, Pipe pipe, uint64_t signal, uint32_t) {
  Append(core, Key(Step::kSignal, call, pipe).Add(core.cube),
         [&] { return Step{Step::kSignal, pipe, call}; });
  program.cores[core.index].words.push_back(signal);
  program.signals = std::max(program.signals, signal + 1);
  signalCores_.resize(program.signals);
  signalCores_[signal] = core.index;
}

void Recorder::Wait(const Core& core, const Call& call, Pipe pipe, std::span<const uint64_t> signals) {
  const auto foreign = [&](uint64_t signal) {
    return signalCores_[signal] != static_cast<uint32_t>(core.index);
  };
  const bool acrossCores = std::ranges::any_of(signals, foreign);
  Append(core, Key(Step::kWait, call, pipe).Add(core.cube, signals.size(), acrossCores), [&] {
    const double latency = acrossCores ? constants_.flagLatency : constants_.eventLatency;
    return Step{.kind = Step::kWait,
                .pipe = pipe,
                .call = call,
                .latency = latency,
                .count = signals.size(),
                .acrossCores = acrossCores};
  });
  program.cores[core.index].words.push_back(signals.size() == 1 ? signals[0] : program.signalLists.size());
  if (signals.size() > 1)
    program.signalLists.insert(program.signalLists.end(), signals.begin(), signals.end());
}

void Recorder::Barrier(const Core& core, const Call& call, Pipe pipe) {
  Append(core, Key(Step::kBarrier, call, pipe).Add(core.cube),
         [&] { return Step{Step::kBarrier, pipe, call}; });
}

}  // namespace twin::model
