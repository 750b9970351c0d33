// The synchronisation that the vendor's compiler inserts under --cce-auto-sync, from asc-devkit's page on it.
//
// That is only on vector cores: between two instructions of pipe V, and between pipe S and each other pipe.
// The twin inserts it just before an instruction that touches the bytes of an unfinished one. The compiler
// cannot know every address, so it may insert more.
#pragma once

#include <unordered_map>

#include "machine.h"
#include "shadow.h"

namespace twin {

class AutoSync : public Observer {
 public:
  explicit AutoSync(Machine& machine);

  // Before the observers see `instruction`.
  void Insert(const Core& core, const Instruction& instruction);

  // The kernel's own synchronisation, which need not be repeated.
  void Execute(const Core&, const Instruction&) override {}
  void Signal(const Core& core, const Call& call, Pipe pipe, uint64_t signal, uint32_t waits) override;
  void Wait(const Core& core, const Call& call, Pipe pipe, std::span<const uint64_t> signals) override;
  void Barrier(const Core& core, const Call& call, Pipe pipe) override;

 private:
  using Tickets = std::array<Ticket, kPipes>;

  struct Issued {
    Pipe pipe;
    bool inFunction;
  };
  struct CoreState {
    Shadow ub, global;
    Tickets last{};
    // For each pipe, the last instruction of each pipe that it has waited for.
    std::array<Tickets, kPipes> awaited{};
  };
  struct Raised {
    int core;
    Pipe pipe;
    Ticket last;
  };

  bool Covers(const Issued& earlier, const Issued& later) const;

  Machine& machine_;
  std::pmr::unsynchronized_pool_resource pool_;
  std::vector<CoreState> cores_;
  std::vector<Issued> issued_;
  std::unordered_map<uint64_t, Raised> signals_;
};

}  // namespace twin
