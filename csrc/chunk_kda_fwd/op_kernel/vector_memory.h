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
using Factors = InUb<TileD::kEnd, 2 * kBlocks * kRowBytes>;
using Scratch = InUb<Factors::kEnd, KdaInputs::kScratchBytes>;
using MinusBeta = InUb<Scratch::kEnd, kChunk * sizeof(float), 2>;
using Constants = InUb<MinusBeta::kEnd, Gate::kConstantBytes>;

struct VectorPorts {
  InQueue<In> inQueue;
  InQueue<Constants, In::kSlots> constants;
  OutQueue<Out> outQueue;

  // Stores x in two parts of bfloat16, whose sum has 16 good bits. The low part goes `apart` bytes behind the
  // high one. Overwrites a square of `spare`.
  __aicore__ inline void StoreSplit(const GmRows& high, uint32_t apart, const Floats& x,
                                    const Floats& spare) {
    const uint32_t width = high.bytes / sizeof(bfloat16_t), rows = Lesser(high.count, kSquareFloats / width);
    const uint32_t count = rows * width;
    for (uint32_t row = 0; row < high.count; row += rows) {
      const LocalTensor<bfloat16_t> parts = outQueue.Acquire<bfloat16_t>();
      Cast(parts, x[row * width], RoundMode::CAST_RINT, count);
      Barrier();
      Cast(spare, parts, RoundMode::CAST_NONE, count);
      Barrier();
      Sub(spare, x[row * width], spare, count);
      Barrier();
      Cast(parts[count], spare, RoundMode::CAST_RINT, count);
      outQueue.Publish();
      const Raw both = outQueue.Receive<uint8_t>();
      const GmRows target = high.Slice(row, rows);
      CopyOut(target, both);
      CopyOut({target.data[apart], rows, target.bytes, target.stride}, both[count * sizeof(bfloat16_t)]);
      outQueue.Release();
    }
    Barrier();
  }
};

}  // namespace chunk
}  // namespace k3
