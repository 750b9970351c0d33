// CausalConv1d: out[t] = SiLU(sum over w of weight[w] * x[t + w - 3]), channel by channel, on packed
// sequences. The three tokens before a sequence come from its slot of a pool, and its last three go back
// there.
//
// A task is a tile of 32 tokens by 256 channels, and the vector cores take tasks in turn. Only a sequence's
// first tile reads the old conv state, so that task also writes the new one, and no cores race for the slot.
//
// UB, in KiB: in 2 x 25 (taps, the inputs for two conv states, three earlier tokens and the tile),
//             out 2 x 16, and on A3 the tile as float32 before and after the convolution, 35 and 32.
#include "causal_conv1d_tiling.h"
#include "common/conv.h"
#include "common/sequences.h"
#include "common/slot_table.h"
#include "common/transfer.h"

namespace k3 {
namespace conv {

constexpr uint32_t kTokens = kConvTileTokens;
constexpr uint32_t kChannels = kConvTileChannels;
// A sequence's first tile writes two conv states: after the last token, and at the checkpoint.
constexpr uint32_t kSaves = 2;
// Byte offsets in a slot of In, which starts with the taps.
constexpr uint32_t kSavedBytes = kConvStateRows * kChannels * sizeof(bfloat16_t);
constexpr uint32_t kRawSaved = kTaps * kChannels * sizeof(float);
constexpr uint32_t kRawRows = kRawSaved + kSaves * kSavedBytes;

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

  __aicore__ inline GmRows ConvState(int64_t slot) const {
    return table_.pool.Rows(slot, 0, 0, kConvStateRows, width_, column_);
  }
  __aicore__ inline uint32_t RowBytes() const { return width_ * sizeof(bfloat16_t); }

  // The conv state after `tokens` of the sequence goes to `slot`. There is none to write if `tokens` is 0.
  struct Save {
    int64_t tokens, slot;
  };

  __aicore__ inline Save Checked(int64_t tokens, int64_t slot) const {
    return {tokens > 0 && tokens <= sequence_.Length() && table_.pool.Holds(slot) ? tokens : 0, slot};
  }

  __aicore__ inline void RunTile(int64_t first) {
    const TokenRange range = sequence_.Tokens(0, first, kTokens);
    const Raw raw = inQueue_.Acquire<uint8_t>();
    CopyIn(raw, {weight_[column_ * sizeof(float)], kTaps, 2 * RowBytes(),
                 tiling_.channels * int64_t{sizeof(float)}});
    if (first == 0) {
      StartSequence(raw);
    } else {
      CopyIn(raw[kRawRows], Inputs(first - kConvStateRows, kConvStateRows + kTokens));
      inQueue_.HandOver();
    }
    ConvolveSilu(outQueue_.Acquire<uint8_t>(), raw[kRawRows], raw.ReinterpretCast<float>(), range.count,
                 width_, X::Get(), Y::Get());
    inQueue_.Recycle();
    outQueue_.Send(out_.Rows(range, width_, column_));
  }

  // Loads the first tile behind the old conv state, and writes the new ones.
  __aicore__ inline void StartSequence(const Raw& raw) {
    const int64_t index = sequence_.Index();
    const Save saves[kSaves] = {Checked(sequence_.Length(), table_.Slot(index)),
                                Checked(table_.Checkpoint(index), table_.CheckpointSlot(index))};
    const uint32_t stateFloats = kConvStateRows * RowBytes() / sizeof(float);
    const bool resumes = table_.Resumes(index);
    if (resumes) CopyIn(raw[kRawRows], ConvState(table_.Slot(index)));
    CopyIn(raw[kRawRows + kConvStateRows * RowBytes()], Inputs(0, kTokens));
    for (uint32_t i = 0; i < kSaves; ++i) {
      if (saves[i].tokens > kTokens)
        CopyIn(raw[kRawSaved + i * kSavedBytes], Inputs(saves[i].tokens - kConvStateRows, kConvStateRows));
    }
    inQueue_.HandOver();
    if (!resumes) {
      Duplicate(raw[kRawRows].ReinterpretCast<float>(), 0.0f, stateFloats);
      Barrier();
    }
    for (uint32_t i = 0; i < kSaves; ++i) {
      if (saves[i].tokens == 0) continue;
      const uint32_t at =
          saves[i].tokens > kTokens ? kRawSaved + i * kSavedBytes : kRawRows + saves[i].tokens * RowBytes();
      DataCopy(outQueue_.Acquire<float>(), raw[at].ReinterpretCast<float>(), stateFloats);
      outQueue_.Send(ConvState(saves[i].slot));
    }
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
