// A launch as the cost model keeps it. The twin runs one core after another, but cores compete for memory in
// the order of time, so their instructions are recorded first and timed afterwards.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "../src/observer.h"

namespace twin::model {

// What all executions of a call with the same operands have in common.
struct Step {
  enum Kind : uint8_t { kWork, kTransfer, kSignal, kWait, kBarrier };

  Kind kind;
  Pipe pipe;
  Call call;
  double cycles = 0;     // for which it holds the pipe; for a transfer, at least
  double conflicts = 0;  // of those, lost to bank conflicts
  double latency = 0;    // until its result, or the signal that it waits for, has arrived
  // Of a transfer: its side in global memory, less the address.
  std::optional<Access> global = {};
  // The separate runs of a transfer, or the signals of a wait.
  uint64_t count = 0;
  bool acrossCores = false;
  // A signal or wait that stands for unit flags. It is no instruction, and needs no result to have arrived.
  bool unitFlag = false;
};

struct CoreProgram {
  bool cube;
  // A step's number, then for a transfer the halves of its address, for a signal its number, and for a wait
  // the signal's number or, if there are several, their place in `Program::signalLists`.
  std::deque<uint32_t> words;
};

// Addresses are those of a device, where each tensor starts on 512 bytes and the workspace comes last.
struct Program {
  std::deque<Step> steps;
  std::vector<CoreProgram> cores;
  std::vector<uint32_t> signalLists;
  uint64_t signals = 0;
  uint64_t workspaceBegin = 0, end = 0;
};

}  // namespace twin::model
