// KdaGateCumsum: out[t] = (g[first token of t's chunk] + ... + g[t]) / ln 2, for the log decay g.
//
// A task is one chunk of one head, and the vector cores take tasks in turn. A chunk passes in tiles of 32
// tokens. Five doubling steps sum a tile, where a token at a time would take 31 dependent instructions.
//
// UB, in KiB: in 4 x 16, out 2 x 16, two tiles of 16 that the steps alternate between, scratch 16, carry 0.5.
#include "common/gate.h"
#include "common/sequences.h"
#include "kda_gate_cumsum_tiling.h"

namespace k3 {
namespace gate_cumsum {

constexpr uint32_t kTokens = 32;
constexpr float kLog2E = 1.4426950408889634f;

using In = InUb<0, kTokens * kRowBytes, 4>;
using Out = InUb<In::kEnd, kTokens * kRowBytes, 2>;
using Tiles = InUb<Out::kEnd, kTokens * kRowBytes, 2>;
using Carry = InUb<Tiles::kEnd, kRowBytes>;
using Scratch = InUb<Carry::kEnd, Gate::kScratchBytes>;
using Constants = InUb<Scratch::kEnd, Gate::kConstantBytes, 2>;

class Kernel {
 public:
  __aicore__ inline Kernel(const Gate& gate, GM_ADDR offsets, GM_ADDR out, const KdaGateCumsumTiling& tiling)
      : tiling_(tiling), gate_(gate), out_(out, tiling.out), sequence_(offsets, tiling.packing) {}

  __aicore__ inline void Run() {
    const int64_t heads = tiling_.heads;
    int64_t task = GetBlockIdx();
    for (; !sequence_.Done(); sequence_.Next()) {
      for (int32_t head = GetBlockIdx(); head < heads; head += GetBlockNum()) {
        sequence_.ZeroUnused(outQueue_, out_, false, head, kKeyDim);
      }
      const int64_t tasks = DivideUp<int64_t>(sequence_.Length(), tiling_.chunkSize) * heads;
      for (; task < tasks; task += GetBlockNum()) SumChunk(task / heads * tiling_.chunkSize, task % heads);
      task -= tasks;
    }
  }

 private:
  __aicore__ inline void SumChunk(int64_t first, int32_t head) {
    const int64_t end = Lesser(first + tiling_.chunkSize, sequence_.Length());
    const Raw constants = constants_.Acquire<uint8_t>();
    gate_.CopyConstants(constants, head);
    constants_.HandOver();
    for (int64_t token = first; token < end; token += kTokens) {
      const TokenRange range = sequence_.Tokens(head, token, kTokens);
      const uint32_t count = range.count * kKeyDim;
      inQueue_.Load(Tiles::Get(0), gate_.input.Rows(range, kKeyDim), gate_.input.ElementBytes());
      gate_.ToLogDecay(Tiles::Get(0), range.count, constants, Scratch::Get());
      if (token > first) {
        Add(Tiles::Get(0), Tiles::Get(0), Carry::Get(), kKeyDim);
        Barrier();
      }
      const Floats sums = SumTile(count);
      DataCopy(Carry::Get(), sums[count - kKeyDim], kKeyDim);
      Muls(outQueue_.Acquire<float>(), sums, kLog2E, count);
      outQueue_.Send(out_.Rows(range, kKeyDim));
      Barrier();
    }
    constants_.Recycle();
  }

  __aicore__ static inline Floats SumTile(uint32_t count) {
    uint32_t side = 0;
    for (uint32_t shift = kKeyDim; shift < count; shift *= 2, side ^= 1) {
      const Floats from = Tiles::Get(side), to = Tiles::Get(side ^ 1);
      DataCopy(to, from, shift);
      Add(to[shift], from[shift], from, count - shift);
      Barrier();
    }
    return Tiles::Get(side);
  }

  const KdaGateCumsumTiling& tiling_;
  const Gate& gate_;
  TokenTensor out_;
  Sequences sequence_;
  InQueue<In> inQueue_;
  InQueue<Constants, In::kSlots> constants_;
  OutQueue<Out> outQueue_;
};

}  // namespace gate_cumsum
}  // namespace k3

extern "C" __global__ __aicore__ void kda_gate_cumsum_k3(GM_ADDR x, GM_ADDR aLog, GM_ADDR dtBias,
                                                         GM_ADDR offsets, GM_ADDR out, GM_ADDR workspace,
                                                         GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::KdaGateCumsumTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::Gate gate(x, aLog, dtBias, tiling.gate);
  k3::gate_cumsum::Kernel kernel(gate, offsets, out, tiling);
  kernel.Run();
}
