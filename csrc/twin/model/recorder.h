// Turns what the twin shows its observers into a Program, and prices each step that needs no other core.
#pragma once

#include <unordered_map>

#include "../src/machine.h"
#include "../src/unit_flags.h"
#include "constants.h"
#include "program.h"

namespace twin::model {

class Recorder : public Observer {
 public:
  Recorder(const Machine& machine, const Constants& constants);

  void Execute(const Core& core, const Instruction& instruction) override;
  void Signal(const Core& core, const Call& call, Pipe pipe, uint64_t signal, uint32_t waits) override;
  void Wait(const Core& core, const Call& call, Pipe pipe, std::span<const uint64_t> signals) override;
  void Barrier(const Core& core, const Call& call, Pipe pipe) override;
  void Return(const Core& core, const Call& call, const Function& function) override;

  Program program;

 private:
  // Tensors that overlap on the host are one allocation.
  struct Allocation {
    uint64_t begin, end, deviceAddress;
  };

  // The signals for the start and the end of an instruction that flipped unit flags.
  struct Flip {
    uint64_t start, end;
    bool rowMajor;
  };

  void Record(const Core& core, const Instruction& instruction);
  void RecordWithUnitFlag(const Core& core, const Instruction& instruction);
  // Appends the step that `key` stands for. `make` is called only the first time.
  template <typename Make>
  void Append(const Core& core, uint64_t key, Make make);
  Step Price(const Core& core, const Instruction& instruction, const Access* global) const;
  void SetUp(const Core& core, const Call& call);
  uint64_t DeviceAddress(uint64_t hostAddress) const;
  bool MissesScalarCache(const Core& core, uint64_t address);

  const Constants& constants_;
  std::vector<Allocation> allocations_;
  std::unordered_map<uint64_t, uint32_t> stepNumbers_;
  std::deque<uint32_t> signalCores_;
  std::vector<std::vector<uint64_t>> scalarCaches_;
  std::vector<bool> isSetUp_;
  std::unordered_map<int, Handovers<Flip>> flips_;
};

}  // namespace twin::model
