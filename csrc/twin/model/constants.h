// Every constant of the cost model, each with its source. Times are in cycles and rates in bytes a cycle,
// unless the name says otherwise. docs/source/cost-model.md explains the choices between sources.
//
//   [ini]     CANN's platform files for the Ascend910_9382 and the Ascend950DT_9582.
//   [peaks]   asc-devkit, docs/zh/api/附录: the theoretical rates of cube and vector instructions.
//   [add], [banks], [copy], [matmul]
//             The timings that the vendor measured for asc-devkit's best-practice examples
//             add_high_performance, bank_conflict_ub, data_copy and matmul_basic_api_high_performance,
//             on a 1.85 GHz chip with A3's core and on a 950PR, which has A5's.
//   [steps]   The same, for cases 0 and 1 of matmul_high_performance: one core, and nothing overlaps.
//   [issue]   asc-devkit, docs/zh/api/附录: which register instructions issue two a cycle.
//   [vfsim]   pto-isa 3186c381, include/pto/costmodel/a5/VfSim/params: the tables of a simulator for A5's
//             vector functions, which the vendor's tile library uses as its cost model.
//   [gelu]    The timings of asc-devkit's gelu_high_performance and gelu_eltwise_high_performance on a 950PR.
//   [tables]  msopmodeling 1.0.9: the 910B1's tables of cycles and bandwidths.
//   [mul]     msopmodeling 1.0.9: Mul's profiled times on a 910B4.
//   [gating]  vllm-ascend PR 9601: the profiled times of FusedGdnGating. See docs/source/calibration.md.
//   [attnres] vllm-ascend 0.35.0rc1: those of AttnResFwd on a 950PR, for 16 tokens.
//   [guess]   No measurement covers it. WithGuessesDoubled() shows how much these matter.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "parts.h"

namespace twin::model {

// [copy]: L2 counts one request for each 128 bytes.
constexpr uint64_t kLineBytes = 128;
// asc-devkit's page on avoiding accesses to one address.
constexpr uint64_t kSameAddressBytes = 512;
// asc-devkit's hardware constraints for A3, on MTE1 and M. The other pipes are taken to be alike.
constexpr uint32_t kQueueDepth = 32;
// The scalar unit's data cache, from asc-devkit's page on the hardware's architecture.
constexpr uint64_t kScalarLineBytes = 64, kScalarLines = 256;

// What one core can move to or from global memory while no other core competes.
struct Port {
  double fromMemory, fromL2, out;
  // The cycles for which it holds up other cores that want the same address.
  double sameAddress;
};

// The defaults are A3's.
struct Constants {
  static constexpr Constants Of(const Part& part) {
    const Chip chip = part.AsChip();
    const Constants a3{part.megahertz, chip.cubeCores, chip.vectorCores, chip.l2Bytes, part.memory};
    return chip.architecture == kA5.architecture ? a3.AsA5() : a3;
  }

  double megahertz;
  uint32_t cubeCores, vectorCores;
  uint64_t l2Bytes;
  Memory memory;

  // [mul]: a line through the shortest times on 1, 8, 32 and 40 cores, less one load and one store.
  double launchUs = 1.5, launchUsPerCore = 0.037;
  // [gating] on one core: what its instructions leave unexplained. An operator also fetches its code, copies
  // its tiling to the stack and works out its addresses. The model charges this at GET_TILING_DATA.
  double operatorSetUp = 5150;

  // [add] case 2: 44 scalar cycles for four instructions and six events.
  double issueInstruction = 8, issueSync = 2;
  double scalarAccess = 11;  // [add] case 0: 34 cycles for two loads and a store
  double eventLatency = 6;   // [add] case 1: what two events add to a serial loop
  double flagLatency = 400;  // [guess]: between cores, as long as a read from memory

  // [banks], [add]: an Add takes 22 cycles more than its repeats, alone or in a stream.
  double vectorStartup = 22;
  // [tables]: the result is ready after this head, the repeats and the instruction's own interval.
  double vectorHead = 14;
  // A5's basic calls load and store registers: two accesses of the UB a cycle, in banks of another layout.
  bool registerVectors = false;

  double cubeStartup = 10;  // [matmul]: the cube's time beyond its fractals, on both chips
  double cubeLatency = 52;  // [steps]: a lone Mmad takes 62 cycles beyond its fractals
  double floatDepth = 4;    // [peaks]: the k that a cycle covers in float32
  // [peaks]. [ini] has twice the first two, which [matmul] rules out.
  double l1ToL0A = 256, l1ToL0B = 128, fromL0C = 128, withinUb = 256;
  double ubToL1 = 128;  // [ini]
  // [matmul]: MTE1 takes 110 cycles beyond its bytes for five loads on A3, and 77 for two on A5.
  double loadStartup = 11, loadLatency = 55;
  double fixpipeStartup = 20, fixpipeLatency = 55;  // [guess]: like a transfer, and like a load

  double l2TbPerS = 5.2;  // [copy], for both chips
  // Reads are from [tables], but for the cube's from L2, where [ini] and [copy] agree. Writes are from [ini].
  // [copy]: if 24 or 48 cores read the same 128 rows at once, they take 48 cycles for each core.
  Port vectorPort{55, 74, 64, 48}, cubePort{73, 110, 86, 48};
  double transferStartup = 20;  // [copy] scenario 1: a stream of 128-byte copies
  // [copy]: strided rows of 128 bytes take 5.3 cycles each, in which the port could read this much.
  double shortestRunFromMemory = 384;
  double shortestRunFromL2ToL1 = 372;               // [steps]: each further row of 128 bytes takes 3.4 cycles
  double shortestOtherRun = shortestRunFromL2ToL1;  // [guess]: from L2 to the UB, and for writes
  double memoryLatency = 400, writeLatency = 166;   // [add] case 1: one core's transfers, less their bytes
  double l2Latency = 200;                           // [guess]: a little more than a write

  double MemoryRate() const { return memory.peakTbPerS * memory.sustainedShare * 1e6 / megahertz; }
  double L2Rate() const { return l2TbPerS * 1e6 / megahertz; }

  constexpr Constants AsA5() const {
    Constants a5 = *this;
    // [copy]: on 64 cores, the task outlasts the average core's transfers by 2.65 us.
    a5.launchUsPerCore = 0.018;
    a5.operatorSetUp = 0;  // [attnres] leaves no time for it
    a5.registerVectors = true;
    a5.vectorStartup = 34;  // [add] cases 2 and 3, which also give two cycles a repeat
    a5.cubeLatency = 82;    // [steps]
    a5.floatDepth = 1;      // [peaks]
    a5.l1ToL0B = 256;       // [peaks]
    // [ini], but for a vector core's reads from memory: it gives only that core's share of the whole.
    // The time at one address is from [copy], as for A3.
    a5.vectorPort = {vectorPort.fromMemory, 100, 100, 17};
    a5.cubePort = {80, 100, 100, 37};
    a5.transferStartup = 39;  // [copy] scenario 1
    a5.memoryLatency = 470;   // [add] case 1
    // [steps]: each further row takes 1.5 cycles, but the first no less than one from memory.
    a5.shortestRunFromL2ToL1 = a5.shortestOtherRun = 153;
    a5.l2Latency = a5.memoryLatency;
    return a5;
  }

  constexpr Constants WithGuessesDoubled() const {
    Constants slow = *this;
    for (double* guess :
         {&slow.flagLatency, &slow.fixpipeStartup, &slow.fixpipeLatency, &slow.shortestOtherRun,
          &slow.l2Latency, &slow.vectorPort.sameAddress, &slow.cubePort.sameAddress}) {
      *guess *= 2;
    }
    if (memory.guessed) slow.memory.sustainedShare /= 2;
    // Only plain reads have measured L2's bandwidth, and a kernel may have to share L2 with other work.
    slow.l2TbPerS /= 2;
    slow.l2Bytes /= 2;
    return slow;
  }
};

// [peaks]: for a register of 32-bit lanes, if it adds or multiplies integers, or casts them or to 8 bits.
constexpr double kA5IntegerCycles = 2;

// Cycles for a repeat of 256 bytes, from [peaks], and the interval before a dependent instruction, from
// [tables]. The first row also serves any call that has none.
struct VectorRate {
  std::string_view name;
  double a3Wide, a3Narrow;  // with lanes of 32 bits, and of 16
  double a5Wide, a5Narrow;
  double interval;
};
inline constexpr VectorRate kVectorRates[] = {
    {"Add", 1, 1, 1, 1, 18},
    {"Mul", 1, 1, 1, 1, 19},
    {"Muls", 1, 1, 1, 1, 19},
    {"GatherMask", 2, 2, 5, 5, 20},  // A5 squeezes a register
    {"MulAddDst", 2, 2, 1, 1, 19},
    {"Div", 2, 4, 4, 8, 25},
    {"Exp", 2, 4, 4, 8, 26},
    {"ExpSub", 0, 0, 4, 4, 0},  // only on registers
    {"Gather from a register", 0, 0, 4, 4, 0},
    {"Ln", 2, 4, 4, 8, 26},
    {"Sqrt", 2, 4, 4, 8, 25},
    // A5 has no instruction for these two: it divides, after a square root for the first.
    {"Rsqrt", 1, 1, 8, 16, 25},
    {"Reciprocal", 1, 1, 4, 8, 25},
    {"Cast", 1, 1, 1, 1, 16},
    {"Cast with integers or 8 bits", 1, 1, kA5IntegerCycles, kA5IntegerCycles, 16},
    {"Duplicate", 1, 1, 1, 1, 13},
    {"BlockReduceSum", 1, 7, 1, 1, 24},
    {"WholeReduceSum", 7, 7, 1, 1, 35},
    // [peaks] gives a maximum the rate of a sum, and the intervals are taken to be alike too.
    {"BlockReduceMax", 1, 7, 1, 1, 24},
    {"WholeReduceMax", 7, 7, 1, 1, 35},
    // [peaks] has 5 elements a cycle, and 84 bytes. [guess]: it has no rate for A5, which is taken to be
    // alike.
    {"Gather", 12.8, 25.6, 12.8, 25.6, 20},
    {"Gatherb", 3, 3, 3, 3, 20},
    {"Truncate", 0, 0, 2, 2, 0},  // only on registers
};

inline const VectorRate& RateNamed(std::string_view name) {
  const auto found = std::ranges::find(kVectorRates, name, &VectorRate::name);
  return found == std::end(kVectorRates) ? kVectorRates[0] : *found;
}

// A5's vector functions. [issue]: two instructions a cycle, and two loads, or a load and a store.
constexpr int kArithmeticPorts = 2, kUbAccesses = 2;
// [peaks], [issue]: a load or store of strided blocks has half the rate of a dense one, and issues alone.
constexpr int kStridedAccessCycles = 2;
// [vfsim]. A register is free again kRegisterRelease cycles after its last reader starts.
constexpr int kDispatchWidth = 5, kRegisterQueueDepth = 58, kInFlightOnPort = 7;
constexpr int kPhysicalRegisters = 68, kRegisterRelease = 4;
// How much sooner than its latency a result can be used. [vfsim] has 2 to 4 for most pairs, and queues before
// the ports that this model lacks. Of 0 to 3, this fits [gelu] best.
constexpr int kForwarding = 2;

// Latencies in float32 and units are from [vfsim], and kFirstPort from [issue]. Rates are in kVectorRates.
// The first row also serves any call that has none.
struct RegisterTiming {
  // Each port has a simple unit, and a special one that works beside it.
  enum Unit : uint8_t { kSimple, kSpecial, kFirstPort };

  std::string_view name;
  int latency;
  Unit unit = kSimple;
  bool slowerOnIntegers = false;
};
inline constexpr RegisterTiming kRegisterTimings[] = {
    {"Max", 6},  // also Maxs, Mins, Compares, Select, ShiftRights, Or and Duplicate
    {"Abs", 5},
    {"Add", 7, RegisterTiming::kSimple, true},
    {"Adds", 7, RegisterTiming::kSimple, true},
    {"Mul", 8, RegisterTiming::kSimple, true},
    {"Muls", 8, RegisterTiming::kSimple, true},
    {"Cast", 8, RegisterTiming::kSimple, true},  // with integers; between float and half it is 7
    {"Exp", 16, RegisterTiming::kSpecial},
    {"Div", 17, RegisterTiming::kSpecial},
    {"Reduce", 16, RegisterTiming::kFirstPort},
    {"ReduceDataBlock", 13, RegisterTiming::kFirstPort},
    {"LoadAlign", 9},
    {"StoreAlign", 9},
    // [guess]: [vfsim] lacks these. They are taken to be like Mul, like Exp, and like ReduceDataBlock.
    {"MulDstAdd", 8},
    {"Axpy", 8},
    {"ExpSub", 16, RegisterTiming::kSpecial},
    {"Interleave", 13, RegisterTiming::kFirstPort},
    {"DeInterleave", 13, RegisterTiming::kFirstPort},
    {"Gather from a register", 13, RegisterTiming::kFirstPort},
    {"Sub", 7, RegisterTiming::kSimple, true},  // like Add
    {"MulAddDst", 8},
    {"Truncate", 8},
    {"Ln", 16, RegisterTiming::kSpecial},
    {"Sqrt", 16, RegisterTiming::kSpecial},
    {"PairReduceElem", 13, RegisterTiming::kFirstPort},
};

}  // namespace twin::model
