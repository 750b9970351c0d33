// CausalConv1d: out[t] = SiLU(sum over w of weight[w] * x[t + w - 3]), channel by channel, on packed
// sequences. The three tokens before a sequence come from its slot of a pool, and its last three go back
// there.
//
// A task is a tile of 32 tokens by 256 channels, and the vector cores take tasks in turn. Only a sequence's
// first tile reads the old conv state, so that task also writes the new one, and no cores race for the slot.
//
// UB, in KiB: in 2 x 22 (taps, three earlier tokens and the tile), out 2 x 16, x 35, y 32.
#include "causal_conv1d_tiling.h"
#include "common/conv.h"
#include "common/sequences.h"
#include "common/slot_table.h"
#include "common/transfer.h"

namespace k3 {
namespace conv {

constexpr uint32_t kTokens = kConvTileTokens;
constexpr uint32_t kChannels = kConvTileChannels;
constexpr uint32_t kRawRows = kTaps * kChannels * sizeof(float);

using In = InUb<0, kRawRows + (kConvStateRows + kTokens) * kChannels * sizeof(bfloat16_t), 2>;
using Out = InUb<In::kEnd, kTokens * kChannels * sizeof(bfloat16_t), 2>;
using X = InUb<Out::kEnd + kBankSkew, (kConvStateRows + kTokens) * kChannels * sizeof(float)>;
using Y = InUb<X::kEnd + kBankSkew, kTokens * kChannels * sizeof(float)>;

class Kernel {
 public:
  __aicore__ inline Kernel(GM_ADDR x, GM_ADDR weight, GM_ADDR offsets, const SlotAddresses& slots,
                           GM_ADDR out, const CausalConv1dTiling& tiling)
      : tiling_(tiling),
        x_(x, tiling.x),
        out_(out, tiling.out),
        table_(slots, tiling.pool, tiling.given),
        sequence_(offsets, tiling.packing),
        weight_(Global(weight)) {}

  __aicore__ inline void Run() {
    const int64_t strips = DivideUp<int64_t>(tiling_.channels, kChannels);
    int64_t task = GetBlockIdx();
    for (; !sequence_.Done(); sequence_.Next()) {
      const bool padding = table_.IsPadding(sequence_.Index());
      for (int64_t strip = GetBlockIdx(); strip < strips; strip += GetBlockNum()) {
        Select(strip);
        sequence_.ZeroUnused(outQueue_, out_, padding, 0, width_, column_);
      }
      const int64_t tasks = padding ? 0 : DivideUp<int64_t>(sequence_.Length(), kTokens) * strips;
      for (; task < tasks; task += GetBlockNum()) {
        Select(task % strips);
        RunTile(task / strips * kTokens);
      }
      task -= tasks;
    }
  }

 private:
  __aicore__ inline void Select(int64_t strip) {
    column_ = strip * kChannels;
    width_ = Lesser<uint32_t>(kChannels, tiling_.channels - column_);
  }

  __aicore__ inline GmRows Inputs(int64_t first, uint32_t limit) const {
    return x_.Rows(sequence_.Tokens(0, first, limit), width_, column_);
  }

  __aicore__ inline void RunTile(int64_t first) {
    const TokenRange range = sequence_.Tokens(0, first, kTokens);
    const uint32_t earlier = kConvStateRows * width_, count = range.count * width_;
    const int64_t index = sequence_.Index();
    const bool fresh = first == 0 && !table_.Resumes(index);
    const Raw raw = inQueue_.Acquire<uint8_t>();
    const Raw tile = raw[kRawRows + earlier * sizeof(bfloat16_t)];
    const uint32_t tapBytes = width_ * sizeof(float);
    CopyIn(raw,
           {weight_[column_ * sizeof(float)], kTaps, tapBytes, tiling_.channels * int64_t{sizeof(float)}});
    if (first > 0) {
      CopyIn(raw[kRawRows], Inputs(first - kConvStateRows, kConvStateRows + kTokens));
    } else {
      if (!fresh)
        CopyIn(raw[kRawRows], table_.pool.Rows(table_.Slot(index), 0, 0, kConvStateRows, width_, column_));
      CopyIn(tile, Inputs(0, kTokens));
    }
    inQueue_.HandOver();

    const Floats x = X::Get(), y = Y::Get();
    if (fresh) {
      Duplicate(x, 0.0f, earlier);
      ToFloats(x[earlier], tile, sizeof(bfloat16_t), count);
    } else {
      ToFloats(x, raw[kRawRows], sizeof(bfloat16_t), earlier + count);
    }
    Convolve(y, width_, x, raw.ReinterpretCast<float>(), range.count, width_);
    inQueue_.Recycle();
    if (first == 0) {
      SaveConvState(sequence_.Length(), table_.Slot(index));
      SaveConvState(table_.Checkpoint(index), table_.CheckpointSlot(index));
    }
    Barrier();
    MulBySigmoid(y, y, count, x);
    Barrier();
    outQueue_.Store(out_.Rows(range, width_, column_), y, sizeof(bfloat16_t));
  }

  // The three inputs that end after `tokens` of the sequence, while its first tile is in x.
  __aicore__ inline void SaveConvState(int64_t tokens, int64_t slot) {
    if (tokens <= 0 || tokens > sequence_.Length() || !table_.pool.Holds(slot)) return;
    const GmRows target = table_.pool.Rows(slot, 0, 0, kConvStateRows, width_, column_);
    if (tokens <= kTokens) {
      outQueue_.Store(target, X::Get()[tokens * width_], sizeof(bfloat16_t));
      return;
    }
    inQueue_.Request(Inputs(tokens - kConvStateRows, kConvStateRows));
    inQueue_.Unpack(outQueue_.Acquire<float>(), sizeof(float), kConvStateRows * target.bytes / sizeof(float));
    outQueue_.Send(target);
  }

  const CausalConv1dTiling& tiling_;
  TokenTensor x_, out_;
  SlotTable table_;
  Sequences sequence_;
  Bytes weight_;
  InQueue<In> inQueue_;
  OutQueue<Out> outQueue_;
  uint32_t column_ = 0;
  uint32_t width_ = 0;
};

}  // namespace conv
}  // namespace k3

extern "C" __global__ __aicore__ void causal_conv1d_k3(GM_ADDR x, GM_ADDR weight, GM_ADDR pool,
                                                       GM_ADDR offsets, GM_ADDR slots, GM_ADDR resumes,
                                                       GM_ADDR checkpoints, GM_ADDR checkpointSlots,
                                                       GM_ADDR out, GM_ADDR poolOut, GM_ADDR workspace,
                                                       GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::CausalConv1dTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::SlotAddresses table{poolOut, slots, resumes, checkpoints, checkpointSlots};
  k3::conv::Kernel kernel(x, weight, offsets, table, out, tiling);
  kernel.Run();
}
