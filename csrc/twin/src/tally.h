// Counts the kernel's own instructions and bytes on each pipe.
#pragma once

#include <algorithm>
#include <array>

#include "chip.h"
#include "observer.h"

namespace twin {

struct Tally : Observer {
  struct Count {
    uint64_t instructions;
    uint64_t bytesRead;
    uint64_t bytesWritten;
  };

  void Execute(const Core&, const Instruction& instruction) override {
    if (instruction.generated) return;
    Count& count = pipes[static_cast<int>(instruction.pipe)];
    ++count.instructions;
    for (const Access& access : instruction.accesses) {
      (access.write ? count.bytesWritten : count.bytesRead) += access.TotalBytes();
    }
  }
  void Signal(const Core&, const Call&, Pipe, uint64_t, uint32_t) override {}
  void Wait(const Core&, const Call&, Pipe, std::span<const uint64_t>) override {}
  void Barrier(const Core&, const Call&, Pipe) override {}

  std::array<Count, kPipes> pipes{};
};

}  // namespace twin
