// KDA's gate, from its raw input to the log decay of each key channel.
#pragma once

#include "common/rows.h"
#include "common/transfer.h"

namespace k3 {

class Gate {
 public:
  static constexpr uint32_t kScratchBytes = 16 * kKiB;
  // A head's A_log, in a block of its own, and then its dt_bias.
  static constexpr uint32_t kConstantBytes = kBlockBytes + kRowBytes;

  __aicore__ inline Gate(GM_ADDR x, GM_ADDR aLog, GM_ADDR bias, const GateArguments& arguments)
      : input(x, arguments.layout), aLog_(Global(aLog)), bias_(Global(bias)), arguments_(arguments) {}

  __aicore__ inline void CopyConstants(const Raw& target, int32_t head) const {
    if (arguments_.form == kGateGiven) return;
    CopyIn(target, Dense(aLog_[head * sizeof(float)], sizeof(float)));
    if (arguments_.hasBias) CopyIn(target[kBlockBytes], Dense(bias_[head * kRowBytes], kRowBytes));
  }

  // In place, on up to 127 rows. Starts and ends with a barrier.
  __aicore__ inline void ToLogDecay(const Floats& g, uint32_t rows, const Raw& constants,
                                    const Floats& scratch) const {
    Barrier();
    if (arguments_.form == kGateGiven) return;
    const Floats minusRate = scratch[kBlockFloats];
    const Floats rest = minusRate[kRepeatFloats];
    Exp(scratch, constants.ReinterpretCast<float>(), kBlockFloats);
    if (arguments_.hasBias) AddRow(g, constants[kBlockBytes].ReinterpretCast<float>(), rows);
    Barrier();
    Muls(scratch, scratch, -1.0f, kBlockFloats);
    Barrier();
    ToColumn(minusRate, scratch, 1);

    const uint32_t count = rows * kKeyDim;
    if (arguments_.form == kGateSoftplus) {
      for (uint32_t i = 0; i < count; i += kSoftplusStep)
        Softplus(g[i], Lesser(kSoftplusStep, count - i), rest);
    } else {
      Duplicate(rest, arguments_.lowerBound, kBlockFloats);
      Barrier();
    }
    const uint8_t repeats = count / kRepeatFloats;
    Mul(g, g, minusRate, kRepeatFloats, repeats,
        BinaryRepeatParams(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0));
    Barrier();
    if (arguments_.form == kGateSoftplus) return;
    Exp(g, g, count);
    Barrier();
    Adds(g, g, 1.0f, count);
    Barrier();
    Div(g, rest, g, kRepeatFloats, repeats, BinaryRepeatParams(1, 0, 1, kRepeatBlocks, 0, kRepeatBlocks));
    Barrier();
  }

  // The same, but for the last barrier.
  __aicore__ inline void ToDecay(const Floats& g, uint32_t rows, const Raw& constants,
                                 const Floats& scratch) const {
    ToLogDecay(g, rows, constants, scratch);
    Exp(g, g, rows * kKeyDim);
  }

  __aicore__ inline const GateArguments& Arguments() const { return arguments_; }

  const TokenTensor input;

 private:
  static constexpr uint32_t kSoftplusStep = 15 * kKeyDim;
  static_assert((kBlockFloats + kRepeatFloats + 2 * kSoftplusStep) * sizeof(float) <= kScratchBytes);

  // max(x, 0) + ln(1 + y) with y = exp(-|x|). What 1 + y rounds away is added back, since a slow decay is
  // made of just that and is applied thousands of times.
  __aicore__ static inline void Softplus(const Floats& x, uint32_t count, const Floats& scratch) {
    const Floats y = scratch, sum = scratch[kSoftplusStep];
    Abs(y, x, count);
    Barrier();
    Maxs(x, x, 0.0f, count);
    Muls(y, y, -1.0f, count);
    Barrier();
    Exp(y, y, count);
    Barrier();
    Adds(sum, y, 1.0f, count);
    Barrier();
    Adds(sum, sum, -1.0f, count);
    Barrier();
    Sub(y, y, sum, count);
    Barrier();
    Add(x, x, y, count);
    Adds(sum, sum, 1.0f, count);
    Barrier();
    Ln(sum, sum, count);
    Barrier();
    Add(x, x, sum, count);
    Barrier();
  }

  Bytes aLog_;
  Bytes bias_;
  const GateArguments& arguments_;
};

}  // namespace k3
