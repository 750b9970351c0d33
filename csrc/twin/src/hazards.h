// Finds pairs of accesses that nothing orders, by vector clocks, and reads of memory never written or stale.
//
// Each pipe of each core has a clock: for every other pipe, the last instruction that is sure to be done
// before this pipe starts its next one. Only events, flags and barriers advance a clock, so the verdict does
// not depend on the order in which the twin happens to run things. A pipe is not ordered even with itself.
#pragma once

#include <unordered_map>
#include <vector>

#include "flag_hazards.h"
#include "machine.h"
#include "scalar_cache.h"
#include "shadow.h"
#include "unit_flags.h"

namespace twin {

class Hazards : public Observer {
 public:
  explicit Hazards(Machine& machine);

  void Execute(const Core& core, const Instruction& instruction) override;
  void Signal(const Core& core, const Call& call, Pipe pipe, uint64_t signal, uint32_t waits) override;
  void Wait(const Core& core, const Call& call, Pipe pipe, std::span<const uint64_t> signals) override;
  void Barrier(const Core& core, const Call& call, Pipe pipe) override;
  void SetFlag(const Core& core, const Call& call, Pipe pipe, const Flag& flag) override;
  void WaitFlag(const Core& core, const Call& call, Pipe pipe, int id) override;
  void Refresh(const Core& core, const Call& call, std::optional<uint64_t> address) override;
  void Finish() override;

 private:
  struct Issued {
    Call call;
    uint32_t agent;
    // Whether its own pipe needs no barrier after it.
    bool keepsOrder = false;
    // An atomic write stands among the readers: it needs a value, and no order with others of its kind.
    bool atomic = false;
    bool hasUnitFlag = false;
  };
  struct CoreState {
    std::array<Clock, kPipes> clocks;
    // Whether a pipe has yet to learn what the scalar unit has waited for.
    std::array<bool, kPipes> behind{};
    std::array<Ticket, kPipes + 1> last{};
    std::vector<Shadow> memories;
    ScalarCache cache;
    // What is done once each Mmad that set unit flags is.
    Handovers<Clock> sums;
    bool started = false;
  };

  CoreState& StateOf(const Core& core);
  Clock& ClockOf(const Core& core, Pipe pipe);
  // What is done once all that `pipe` has been given is.
  Clock ClockAfter(const Core& core, Pipe pipe);
  void Check(const Core& core, const Instruction& instruction, const Access& access, const Clock& clock);
  void PassPaddingOn(const Core& core, const Instruction& load);
  void ReportUndefined(const Core& core, const Call& call, Space space, uint64_t address, Ticket writer);
  bool Done(Ticket earlier, const Clock& clock) const { return earlier <= clock[issued_[earlier].agent]; }
  bool WrittenBack(Ticket store, const Clock& clock) const;
  void CheckCacheLine(const Core& core, const Call& call, uint64_t address, const Clock& clock);
  void CheckCoherence(const Core& core, const Instruction& instruction, const Access& access,
                      uint64_t address, Ticket writer, const Clock& clock);
  void ReportPair(const Core& core, const Instruction& instruction, const Access& access, uint64_t address,
                  Ticket earlier, bool earlierWrote);

  Machine& machine_;
  FlagHazards flags_;
  std::pmr::unsynchronized_pool_resource pool_;
  std::vector<Issued> issued_;
  std::vector<CoreState> cores_;
  Shadow global_;
  // The parts of L1, by address and length, that the latest load found undefined.
  std::vector<std::pair<uint64_t, uint64_t>> padding_;
  std::unordered_map<uint64_t, std::pair<Clock, uint32_t>> signals_;
  // Of scalar stores to global memory: the last to each line, and the refresh that wrote each one back.
  std::unordered_map<uint64_t, Ticket> lastStores_;
  std::unordered_map<Ticket, Ticket> writeBacks_;
};

}  // namespace twin
