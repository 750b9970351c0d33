// The scalar unit issues steps in order into each pipe's queue, and stops at a full one. A pipe runs its own
// in order. All that is decided within a core, so a core runs ahead until each pipe needs a signal or global
// memory. Transfers then take turns at L2 and memory, a piece at a time, in the order of time.
#include "timeline.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <unordered_map>

#include "same_address.h"

namespace twin::model {
namespace {

// Small enough that cores share the bandwidth fairly. It is no property of the chip.
constexpr uint64_t kPieceLines = 32;
constexpr uint32_t kTracedCores = 3;
constexpr double kNotRaised = -1;

struct Issued {
  uint32_t number;
  const Step* step;
  uint64_t argument;
  double time;
};

struct Transfer {
  Issued issued;
  double start;
  uint64_t piecesLeft = 0;
  // For each piece.
  double portCycles = 0, l2Cycles = 0, memoryCycles = 0;
  double busy = 0, latency = 0;
};

struct PipeState {
  bool Idle() const { return taken == queued && !transfer; }

  // A slot's time becomes that at which its step left the queue.
  std::array<Issued, kQueueDepth> queue{};
  uint64_t queued = 0, taken = 0;
  double free = 0;  // when the next step may start
  double done = 0;  // when all results so far have arrived
  std::optional<Transfer> transfer;
  uint64_t awaited = UINT64_MAX;
};

struct CoreState {
  PipeState& Scalar() { return pipes[0]; }

  uint32_t index;
  CoreProgram& program;
  // A launch with more blocks than the chip has cores runs them in turn.
  uint32_t physical;
  CoreState* next = nullptr;
  bool ended = false;
  std::array<PipeState, kPipes> pipes{};
};

class Player {
 public:
  Player(Program& program, const Constants& constants, L2& l2, size_t slices)
      : program_(program),
        c_(constants),
        slices_(slices),
        l2_(l2),
        sameAddress_(program),
        signals_(program.signals, kNotRaised) {
    result_.steps.resize(program.steps.size());
    std::vector<CoreState*> ofKind[2];
    for (CoreProgram& each : program.cores) {
      std::vector<CoreState*>& earlier = ofKind[each.cube];
      const size_t atOnce = each.cube ? c_.cubeCores : c_.vectorCores;
      CoreState& core = cores_.emplace_back(cores_.size(), each, result_.cores.size());
      if (earlier.size() < atOnce) {
        result_.cores.push_back({each.cube});
        ready_.push_back(&core);
      } else {
        earlier[earlier.size() - atOnce]->next = &core;
        core.physical = earlier[earlier.size() - atOnce]->physical;
      }
      earlier.push_back(&core);
    }
  }

  Timeline Play() {
    while (!ready_.empty() || !turns_.empty()) {
      if (!ready_.empty()) {
        CoreState& core = *ready_.back();
        ready_.pop_back();
        Advance(core);
      } else {
        const auto [time, core, pipe] = turns_.top();
        turns_.pop();
        MovePiece(cores_[core], pipe, time);
      }
    }
    result_.ended = std::ranges::all_of(cores_, &CoreState::ended);
    return std::move(result_);
  }

 private:
  using Turn = std::tuple<double, uint32_t, int>;

  static double Done(const CoreState& core) {
    double done = 0;
    for (const PipeState& pipe : core.pipes) done = std::max({done, pipe.free, pipe.done});
    return done;
  }

  void Advance(CoreState& core) {
    for (bool moved = true; moved;) {
      moved = false;
      for (int pipe = 0; pipe < kPipes; ++pipe) {
        while (Start(core, pipe)) moved = true;
      }
      while (Issue(core)) moved = true;
    }
    if (core.ended || !core.program.words.empty() || !std::ranges::all_of(core.pipes, &PipeState::Idle))
      return;
    core.ended = true;
    result_.cycles = std::max(result_.cycles, Done(core));
    if (!core.next) return;
    core.next->Scalar().free = Done(core);
    ready_.push_back(core.next);
  }

  bool Issue(CoreState& core) {
    std::deque<uint32_t>& words = core.program.words;
    PipeState& scalar = core.Scalar();
    if (words.empty() || !scalar.Idle()) return false;
    const auto take = [&] {
      const uint64_t word = words.front();
      words.pop_front();
      return word;
    };
    const Step& step = program_.steps[words.front()];
    if (step.pipe == Pipe::kAll) {
      if (!std::ranges::all_of(core.pipes, &PipeState::Idle)) return false;
      const double start = std::exchange(scalar.free, Done(core));
      Account(core, 0, take(), start, 0, scalar.free - start);
      return true;
    }
    PipeState& pipe = core.pipes[static_cast<int>(step.pipe)];
    if (pipe.queued - pipe.taken == kQueueDepth) return false;

    const uint32_t number = take();
    uint64_t argument = step.kind == Step::kWork || step.kind == Step::kBarrier ? 0 : take();
    if (step.kind == Step::kTransfer) argument = argument << 32 | take();
    const bool sync = step.kind != Step::kWork && step.kind != Step::kTransfer;
    const double cycles = step.unitFlag           ? 0
                          : sync                  ? c_.issueSync
                          : step.pipe == Pipe::kS ? 0
                                                  : c_.issueInstruction;
    Issued& slot = pipe.queue[pipe.queued++ % kQueueDepth];
    scalar.free = std::max(scalar.free, slot.time) + cycles;
    result_.cores[core.physical].busy[0] += cycles;
    slot = {number, &step, argument, scalar.free};
    return true;
  }

  // Starts the next step in a pipe's queue, unless the time of that is not known yet.
  bool Start(CoreState& core, int index) {
    PipeState& pipe = core.pipes[index];
    if (pipe.taken == pipe.queued || pipe.transfer) return false;
    Issued& issued = pipe.queue[pipe.taken % kQueueDepth];
    const Step& step = *issued.step;
    const double start = std::max(pipe.free, issued.time);
    double end = start;
    switch (step.kind) {
      case Step::kWork:
        end += step.cycles;
        pipe.done = std::max(pipe.done, end + step.latency);
        break;
      case Step::kTransfer:
        pipe.transfer = {issued, start};
        turns_.emplace(start, core.index, index);
        break;
      case Step::kSignal:
        Raise(issued.argument, step.unitFlag ? start : std::max(start, pipe.done));
        break;
      case Step::kWait:
        for (uint64_t i = 0; i < step.count; ++i) {
          const uint64_t signal =
              step.count == 1 ? issued.argument : program_.signalLists[issued.argument + i];
          if (signals_[signal] == kNotRaised) {
            if (step.acrossCores && std::exchange(pipe.awaited, signal) != signal)
              waiters_.emplace(signal, &core);
            return false;
          }
          end = std::max(end, signals_[signal] + step.latency);
        }
        break;
      case Step::kBarrier:
        end = std::max(end, pipe.done);
    }
    if (!pipe.transfer)
      Account(core, index, issued.number, start, step.cycles, step.cycles ? 0 : end - start);
    issued.time = step.kind == Step::kWait ? end : start;
    pipe.free = end;
    ++pipe.taken;
    return true;
  }

  void Raise(uint64_t signal, double time) {
    signals_[signal] = time;
    const auto [first, last] = waiters_.equal_range(signal);
    for (auto waiter = first; waiter != last; ++waiter) ready_.push_back(waiter->second);
    waiters_.erase(first, last);
  }

  // What is in L2 at a transfer's start decides its cost.
  void Plan(Transfer& transfer, const Access& access, bool cube) {
    const Port& port = cube ? c_.cubePort : c_.vectorPort;
    const Step& step = *transfer.issued.step;
    const Traffic traffic = l2_.Serve(access);
    const double bytes = traffic.touched * kLineBytes;
    const double memoryBytes = (traffic.fetched + traffic.writtenOut) * kLineBytes;
    const double missed = static_cast<double>(traffic.fetched) / traffic.touched;
    const double shortestRun = cube && !access.write ? c_.shortestRunFromL2ToL1 : c_.shortestOtherRun;
    const double portCycles =
        missed * std::max(bytes, step.count * c_.shortestRunFromMemory) / port.fromMemory +
        (1 - missed) * std::max(bytes, step.count * shortestRun) / (access.write ? port.out : port.fromL2);
    const uint64_t pieces = (traffic.touched + kPieceLines - 1) / kPieceLines;
    transfer.piecesLeft = pieces;
    transfer.busy = std::max(step.cycles, portCycles);
    transfer.portCycles = transfer.busy / pieces;
    transfer.l2Cycles = bytes / c_.L2Rate() / pieces;
    transfer.memoryCycles = memoryBytes / c_.MemoryRate() / pieces;
    transfer.latency = step.latency + (access.write ? c_.writeLatency
                                       : missed     ? c_.memoryLatency
                                                    : c_.l2Latency);
    result_.l2Bytes += bytes;
    result_.memoryBytes += memoryBytes;
  }

  void MovePiece(CoreState& core, int index, double time) {
    PipeState& pipe = core.pipes[index];
    Transfer& transfer = *pipe.transfer;
    if (!transfer.piecesLeft) {
      Access access = *transfer.issued.step->global;
      access.view.address = transfer.issued.argument;
      Plan(transfer, access, core.program.cube);
      const Port& port = core.program.cube ? c_.cubePort : c_.vectorPort;
      const double turn = sameAddress_.Join(access, core.physical, time, port.sameAddress);
      if (turn > time) return turns_.push({turn, core.index, index});
    }
    l2Free_ = std::max(l2Free_, time) + transfer.l2Cycles;
    double end = std::max(time + transfer.portCycles, l2Free_);
    if (transfer.memoryCycles) {
      memoryFree_ = std::max(memoryFree_, time) + transfer.memoryCycles;
      end = std::max(end, memoryFree_);
    }
    if (--transfer.piecesLeft) return turns_.push({end, core.index, index});

    pipe.done = std::max(pipe.done, end + transfer.latency);
    // The scalar unit waits for what it loads. The other pipes go on to their next transfer.
    pipe.free = &pipe == &core.Scalar() ? pipe.done : end;
    Account(core, index, transfer.issued.number, transfer.start, transfer.busy,
            std::max(0.0, pipe.free - transfer.start - transfer.busy));
    pipe.transfer.reset();
    ready_.push_back(&core);
  }

  void Account(const CoreState& core, int pipe, uint32_t step, double start, double busy, double waited) {
    Timeline::Total& total = result_.steps[step];
    ++total.executions;
    total.busy += busy;
    total.waited += waited;
    total.cube = core.program.cube;
    result_.cores[core.physical].busy[pipe] += busy;
    if (result_.slices.size() < slices_ && core.index < kTracedCores && busy + waited > 0) {
      result_.slices.push_back({core.index, step, start, start + busy + waited});
    }
  }

  Program& program_;
  const Constants& c_;
  const size_t slices_;
  L2& l2_;
  SameAddressQueues sameAddress_;
  std::vector<double> signals_;
  std::deque<CoreState> cores_;
  std::vector<CoreState*> ready_;
  std::unordered_multimap<uint64_t, CoreState*> waiters_;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns_;
  double l2Free_ = 0, memoryFree_ = 0;
  Timeline result_;
};

}  // namespace

Timeline Play(Program& program, const Constants& constants, L2& l2, size_t slices) {
  return Player(program, constants, l2, slices).Play();
}

}  // namespace twin::model
