// The rules are from asc-devkit's two pages on avoiding UB bank conflicts and from its example
// bank_conflict_ub.
//
// A3 has 16 groups of three banks. Blocks go round the groups, and each 64 KiB has banks of its own. A group
// gives one block a cycle and takes one, but a bank does not do both at once. A repeat's result is written
// while the next repeat reads.
//
// A5 has 8 groups of two banks, and blocks go round all 16. A bank gives one block a cycle, and a group takes
// one. Where its operands lie relative to each other moved the vendor's timings by a tenth, and is left out.
#include "vector_cost.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "../src/chip.h"

namespace twin::model {
namespace {

// The distinct blocks that one repeat reads, or writes.
class Blocks {
 public:
  void Add(const Operand& operand, uint32_t lanes, uint64_t repeat) {
    const uint64_t first = operand.view.address / kBlockBytes + repeat * operand.repeatStride;
    const uint32_t bytes = std::min(lanes * SizeOf(operand.view.type), kRepeatBytes);
    for (uint64_t i = 0; i * kBlockBytes < bytes; ++i) {
      const uint64_t block = first + i * operand.blockStride;
      if (count_ < blocks_.size() && !std::ranges::count(All(), block)) blocks_[count_++] = block;
    }
  }
  // How many lie in the fullest of `ways` places that blocks go round.
  int Deepest(uint64_t ways) const {
    std::array<int, 16> depth{};
    for (uint64_t block : All()) ++depth[block % ways];
    return std::ranges::max(depth);
  }
  // A bit for each of A3's 48 banks.
  uint64_t Banks() const {
    uint64_t banks = 0;
    for (uint64_t block : All())
      banks |= uint64_t{1} << (block % 16 + block * kBlockBytes / (64 * kKiB) * 16) % 64;
    return banks;
  }

 private:
  std::span<const uint64_t> All() const { return {blocks_.data(), count_}; }

  std::array<uint64_t, 32> blocks_;
  size_t count_ = 0;
};

const VectorRate& RateOf(const Instruction& instruction) {
  const auto isCommon = [](const Operand& x) {
    return x.view.type == DType::kFloat || x.view.type == DType::kHalf || x.view.type == DType::kBFloat16;
  };
  std::string_view name = instruction.call.name;
  if (name == "Cast" && !std::ranges::all_of(instruction.operands, isCommon)) {
    name = "Cast with integers or 8 bits";
  }
  // These issue the instruction of another call.
  if (name == "ReduceDataBlock" || name == "BlockReduceMin") name = "BlockReduceSum";
  for (std::string_view other : {"ReduceRepeat", "WholeReduceMin", "ReduceSum", "ReduceMax", "ReduceMin"}) {
    if (name == other) name = "WholeReduceSum";
  }
  return RateNamed(name);
}

}  // namespace

VectorCost CostOfVector(const Instruction& instruction, const Constants& constants) {
  const std::string_view name = instruction.call.name;
  const VectorRate& rate = RateOf(instruction);
  const double latency = std::max(0.0, constants.vectorHead + rate.interval - constants.vectorStartup);
  if (instruction.operands.empty()) {
    const double cycles = std::ceil(instruction.accesses.back().TotalBytes() / constants.withinUb);
    return {constants.vectorStartup + cycles, 0, latency};
  }

  const Operand& target = instruction.operands.front();
  const auto sources = instruction.operands.subspan(1);
  const bool readsTarget = name == "MulAddDst" || name == "FusedMulAdd" || name == "Axpy";
  uint32_t widest = 1;
  for (const Operand& operand : instruction.operands) widest = std::max(widest, SizeOf(operand.view.type));
  const uint32_t lanes = instruction.lanes ? instruction.lanes : kRepeatBytes / widest;
  const bool wide = widest >= 4;
  // A5 reads two registers in a cycle, or reads one and writes one.
  const double least = constants.registerVectors ? std::max<double>(wide ? rate.a5Wide : rate.a5Narrow,
                                                                    (sources.size() + readsTarget + 2) / 2)
                                                 : (wide ? rate.a3Wide : rate.a3Narrow);

  double cycles = 0;
  uint64_t banksBeingWritten = 0;
  for (uint64_t repeat = 0; repeat < instruction.repeats; ++repeat) {
    Blocks read, written;
    written.Add(target, lanes, repeat);
    int accesses;
    if (constants.registerVectors) {
      accesses = written.Deepest(8);
      for (const Operand& source : sources) {
        Blocks own;
        own.Add(source, lanes, repeat);
        accesses = std::max(accesses, own.Deepest(16));
      }
    } else {
      for (const Operand& source : sources) read.Add(source, lanes, repeat);
      if (readsTarget) read.Add(target, lanes, repeat);
      accesses = std::max({read.Deepest(16), written.Deepest(16), read.Banks() & banksBeingWritten ? 2 : 1});
      // A reduction's few results have no strides, and leave in one write now and then.
      banksBeingWritten = target.repeatStride ? written.Banks() : 0;
    }
    cycles += std::max<double>(least, accesses);
  }
  return {constants.vectorStartup + cycles, cycles - least * instruction.repeats, latency};
}

}  // namespace twin::model
