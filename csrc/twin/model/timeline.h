// Plays a Program on a timeline for each pipe of each core.
#pragma once

#include <array>

#include "../src/chip.h"
#include "constants.h"
#include "l2.h"
#include "program.h"

namespace twin::model {

// Times are in cycles, from when the cores start.
struct Timeline {
  // Of one step, over all cores.
  struct Total {
    uint64_t executions = 0;
    double busy = 0;
    // For a signal, a barrier, or its turn at an address, L2 and memory.
    double waited = 0;
    bool cube = false;
  };
  struct CoreUse {
    bool cube;
    std::array<double, kPipes> busy{};
  };
  struct Slice {
    uint32_t core, step;
    double start, end;
  };

  // False if full queues left cores waiting for each other.
  bool ended = true;
  double cycles = 0;
  uint64_t memoryBytes = 0, l2Bytes = 0;
  std::vector<Total> steps;
  std::vector<CoreUse> cores;
  std::vector<Slice> slices;
};

// Uses up `program`'s words. Keeps the first `slices` slices of the first three cores: a mixed launch's
// block.
Timeline Play(Program& program, const Constants& constants, L2& l2, size_t slices);

}  // namespace twin::model
