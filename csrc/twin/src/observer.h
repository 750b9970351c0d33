// What a launch looks like from outside: each core's instructions and synchronisation, in program order.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "twin/units.h"

namespace twin {

struct Core;
struct Function;

// `outer` groups of `inner` runs of `bytes`. Runs that touch or repeat are merged.
struct Access {
  Access(const View& view, bool write, uint64_t bytes, uint64_t inner = 1, uint64_t innerStride = 0,
         uint64_t outer = 1, uint64_t outerStride = 0);

  uint64_t End() const {
    return view.address + (outer - 1) * outerStride + (inner - 1) * innerStride + bytes;
  }
  uint64_t TotalBytes() const { return outer * inner * bytes; }

  template <typename Visit>
  void ForEachRun(Visit visit) const {
    for (uint64_t o = 0; o < outer; ++o) {
      for (uint64_t i = 0; i < inner; ++i) visit(view.address + o * outerStride + i * innerStride, bytes);
    }
  }

  View view;
  bool write;
  uint64_t bytes, inner, innerStride, outer, outerStride;
  // The core whose memory this is, if not the one that runs the instruction.
  Core* owner = nullptr;
  // Whether a kernel may use what this writes.
  bool defined = true;
  // Whether this write combines with what is there, so that its order among such writes is free.
  bool atomic = false;
};

constexpr bool kRead = false, kWrite = true;

// Copies from the address of an instruction's first access to that of its last.
using Move = std::function<void(uint8_t* to, const uint8_t* from)>;

struct Instruction {
  Call call;
  Pipe pipe;
  std::span<const Access> accesses;  // the reads come first
  // Vector repeats, bursts of a transfer, or fractals.
  uint64_t repeats = 1;
  // A vector instruction's target, then its sources, with their strides.
  std::span<const Operand> operands = {};
  // How far its first repeat reaches, or 0 for all the way.
  uint32_t lanes = 0;
  // Of a matrix product.
  uint32_t m = 0, n = 0, k = 0;
  // Of a load or store of registers: the vector function whose latest step it is.
  const Function* function = nullptr;
  // Of a load into L0A or L0B.
  const Move* move = nullptr;
  // Whether it is part of the code that CANN generates around a kernel.
  bool generated = false;
  // Of Mmad and Fixpipe. `rowMajor` is the order in which they go through L0C.
  UnitFlag unitFlag = UnitFlag::kOff;
  bool rowMajor = false;
  bool hf32 = false;
};

// A flag between cores. Once each sender has set it, the counter of each receiver goes up.
struct Flag {
  int id, mode;
  std::span<Core* const> senders, receivers;
};

class Observer {
 public:
  virtual ~Observer() = default;
  virtual void Execute(const Core& core, const Instruction& instruction) = 0;
  // `pipe` raises `signal` once its earlier instructions are done. `waits` waits will name it.
  virtual void Signal(const Core& core, const Call& call, Pipe pipe, uint64_t signal, uint32_t waits) = 0;
  // `pipe` goes on once all `signals` are raised. The scalar pipe holds up the whole core.
  virtual void Wait(const Core& core, const Call& call, Pipe pipe, std::span<const uint64_t> signals) = 0;
  virtual void Barrier(const Core& core, const Call& call, Pipe pipe) = 0;
  // These two say which flag a Signal was, and which one the next Wait is.
  virtual void SetFlag(const Core& core, const Call& call, Pipe pipe, const Flag& flag) {}
  virtual void WaitFlag(const Core& core, const Call& call, Pipe pipe, int id) {}
  // The scalar unit's cache writes back and forgets the line of `address`, or all lines.
  virtual void Refresh(const Core& core, const Call& call, std::optional<uint64_t> address) {}
  // A vector function has ended, and all its instructions with it.
  virtual void Return(const Core& core, const Call& call, const Function& function) {}
  // Every core has reached its end.
  virtual void Finish() {}
};

}  // namespace twin
