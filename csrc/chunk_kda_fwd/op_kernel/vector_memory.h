// The buffers of the vector stages that use the basic API. The stages use them in turn.
#pragma once

#include "common/kda_inputs.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

using In = InUb<0, kChunk * kWideRow, 2>;
using Out = InUb<In::kEnd, kChunk * kWideRow, 2>;
using TileQ = InUb<Out::kEnd + kBankSkew, kChunk * kRowBytes>;
using TileK = InUb<TileQ::kEnd, kChunk * kRowBytes>;
using TileD = InUb<TileK::kEnd + kBankSkew, kChunk * kRowBytes>;
using Factors = InUb<TileD::kEnd, (2 * kBlocks + 1) * kRowBytes>;
using Scratch = InUb<Factors::kEnd, KdaInputs::kScratchBytes>;
using Constants = InUb<Scratch::kEnd, Gate::kConstantBytes>;

struct VectorPorts {
  InQueue<In> inQueue;
  InQueue<Constants, In::kSlots> constants;
  OutQueue<Out> outQueue;

  // Stores each row of x as two runs of bfloat16, whose sum has 16 good bits. Overwrites a square of `spare`.
  __aicore__ inline void StoreSplit(const GmRows& target, const Floats& x, const Floats& spare) {
    const uint32_t width = target.bytes / sizeof(float), rows = Lesser(target.count, kSquareFloats / width);
    const uint8_t blocks = width / kBlockFloats;
    const UnaryRepeatParams strides(1, 1, blocks, blocks);
    for (uint32_t row = 0; row < target.count; row += rows) {
      const LocalTensor<bfloat16_t> parts = outQueue.Acquire<bfloat16_t>();
      for (uint32_t c = 0; c < width; c += kRepeatFloats)
        Cast(parts[c], x[row * width + c], RoundMode::CAST_RINT, kRepeatFloats, rows, strides);
      Barrier();
      for (uint32_t c = 0; c < width; c += kRepeatFloats)
        Cast(spare[c], parts[c], RoundMode::CAST_NONE, kRepeatFloats, rows, strides);
      Barrier();
      Sub(spare, x[row * width], spare, rows * width);
      Barrier();
      for (uint32_t c = 0; c < width; c += kRepeatFloats)
        Cast(parts[width + c], spare[c], RoundMode::CAST_RINT, kRepeatFloats, rows, strides);
      outQueue.Send(target.Slice(row, rows));
    }
    Barrier();
  }
};

}  // namespace chunk
}  // namespace k3
