// The vector core's buffers, which its stages use in turn.
#pragma once

#include "common/kda_inputs.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

constexpr uint32_t kTileFloats = kChunk * kKeyDim;
constexpr uint32_t kSquareFloats = kChunk * kChunk;

using In = InUb<0, kChunk * kWideRow, 2>;
using Out = InUb<In::kEnd, kChunk * kWideRow, 2>;
using TileQ = InUb<Out::kEnd + kBankSkew, kChunk * kRowBytes>;
using TileK = InUb<TileQ::kEnd, kChunk * kRowBytes>;
using TileD = InUb<TileK::kEnd + kBankSkew, kChunk * kRowBytes>;
using Factors = InUb<TileD::kEnd, 2 * kBlocks * kRowBytes>;
using Scratch = InUb<Factors::kEnd, KdaInputs::kScratchBytes>;
using Constants = InUb<Scratch::kEnd, Gate::kConstantBytes>;
// Where the cube writes the UB, its updates of the state arrive here in turn.
using Deltas = InUb<Constants::kEnd, kMaxWidth / 2 * kRowBytes, kCubeWritesUb ? 2 : 0>;

struct VectorPorts {
  InQueue<In> inQueue;
  InQueue<Constants, In::kSlots> constants;
  OutQueue<Out> outQueue;

  // Stores `count` floats as two runs of bfloat16, whose sum has 16 good bits. Overwrites `spare`.
  __aicore__ inline void StoreSplit(const Bytes& target, const Floats& x, uint32_t count,
                                    const Floats& spare) {
    const uint32_t bytes = count * sizeof(bfloat16_t);
    const LocalTensor<bfloat16_t> high = outQueue.Acquire<bfloat16_t>();
    Cast(high, x, RoundMode::CAST_RINT, count);
    Barrier();
    Cast(spare, high, RoundMode::CAST_NONE, count);
    outQueue.Send(Dense(target, bytes));
    Barrier();
    Sub(spare, x, spare, count);
    Barrier();
    outQueue.Store(Dense(target[bytes], bytes), spare, sizeof(bfloat16_t));
    Barrier();
  }
};

}  // namespace chunk
}  // namespace k3
