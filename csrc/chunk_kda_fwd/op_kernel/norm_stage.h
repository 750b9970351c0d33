// Vector stage 4, if there is an output gate: out = RMSNorm(o) * weight * sigmoid(gate), in place.
// Several cubes scan the channels of one head, so a row of o is whole only once the window's scan is over.
#pragma once

#include "schedule.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

constexpr float kRootOfKeyDim = 11.313708498984761f;

struct NormAddresses {
  GM_ADDR outputGate;
  GM_ADDR weight;
};

class NormStage {
 public:
  __aicore__ inline NormStage(VectorPorts& ports, const NormAddresses& at, GM_ADDR out,
                              const ChunkKdaFwdTiling& tiling)
      : ports_(ports),
        out_(out, tiling.kda.out),
        gate_(at.outputGate, tiling.outputGate),
        weight_(Global(at.weight)),
        tiling_(tiling) {}

  // The vector cores take the window's items in turn. The next one loads while this one computes.
  __aicore__ inline void Run(const Window& window) {
    const int64_t heads = tiling_.kda.heads, cores = 2 * GetBlockNum();
    int64_t item = GetBlockIdx();
    if (!window.Has(item)) return;
    const Floats o = TileQ::Get(), gate = TileK::Get(), weight = Factors::Get();
    ports_.inQueue.Load(weight, Dense(weight_, kRowBytes), sizeof(float));
    Cursor cursor = window.start;
    Request(cursor, item / heads, item % heads);
    for (; window.Has(item); item += cores) {
      const TokenRange range = cursor.Tokens(item % heads);
      const uint32_t size = range.count * kKeyDim;
      ports_.inQueue.Unpack(o, sizeof(bfloat16_t), size);
      ports_.inQueue.Unpack(gate, sizeof(bfloat16_t), size);
      const int64_t next = item + cores;
      if (window.Has(next)) Request(cursor, next / heads - item / heads, next % heads);
      Barrier();
      Normalise(o, range.count, kRootOfKeyDim, tiling_.normEpsilon * static_cast<float>(int32_t{kKeyDim}),
                Scratch::Get());
      Barrier();
      MulByRow(o, o, weight, range.count);
      MulBySigmoid(gate, o, size, TileD::Get());
      Barrier();
      ports_.outQueue.Store(out_.Rows(range, kKeyDim), gate, sizeof(bfloat16_t));
      Barrier();
    }
  }

 private:
  __aicore__ inline void Request(Cursor& cursor, int64_t chunksAhead, int32_t head) {
    cursor.Skip(chunksAhead);
    ports_.inQueue.Request(out_.Rows(cursor.Tokens(head), kKeyDim));
    ports_.inQueue.Request(gate_.Rows(cursor.Tokens(head), kKeyDim));
  }

  VectorPorts& ports_;
  const TokenTensor out_, gate_;
  const Bytes weight_;
  const ChunkKdaFwdTiling& tiling_;
};

}  // namespace chunk
}  // namespace k3
