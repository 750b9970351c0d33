// With a conv weight, q, k and v are the inputs of KDA's convolution, and the vector cores apply it as they
// load them. The values then wait for the scan in the output, whose place they have there.
//
// Only a sequence's first chunk reads the old conv state. So that item also writes the new ones, and no cores
// race for the slot.
#pragma once

#include "common/conv.h"
#include "common/kda_inputs.h"
#include "common/slot_table.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

class ConvInputs {
 public:
  // The order of their channels in the weight and in the pool.
  enum Part : uint32_t { kQ, kK, kV, kParts };
  static constexpr uint32_t kTapBytes = kTaps * kRowBytes, kStateBytes = kConvStateRows * kWideRow;

  __aicore__ inline ConvInputs(GM_ADDR weight, GM_ADDR pool, const KdaInputs& inputs, const TokenTensor& out,
                               const SlotTable& table, const ChunkKdaFwdTiling& tiling)
      : isGiven(tiling.convPool.slots > 0),
        inputs_(inputs),
        out_(out),
        table_(table),
        weight_(Global(weight)),
        pool_(pool, tiling.convPool),
        heads_(tiling.kda.heads) {}

  __aicore__ inline void CopyTaps(const Raw& target, Part part, const Item& item) const {
    CopyIn(target,
           {weight_[Column(part, item) * sizeof(float)], kTaps, kRowBytes, kParts * heads_ * kRowBytes});
  }

  // The `rows` inputs before token `end` of the item's sequence. Clear must follow once they have arrived.
  __aicore__ inline void Copy(const Raw& target, Part part, const Item& item, int64_t end,
                              uint32_t rows) const {
    const uint32_t old = Old(end, rows);
    if (old > 0 && table_.Resumes(item.sequence))
      CopyIn(target, State(table_.Slot(item.sequence), part, item).Slice(kConvStateRows - old, old));
    if (old == rows) return;
    TokenRange range = item.tokens;
    range.count = rows - old;
    range.first += end - range.count - item.before;
    const TokenTensor& source = part == kQ ? inputs_.q : part == kK ? inputs_.k : inputs_.v;
    CopyIn(target[old * kWideRow], source.Rows(range, kKeyDim));
  }

  // A sequence that does not resume starts from zeros.
  __aicore__ inline void Clear(const Raw& target, const Item& item, int64_t end, uint32_t rows) const {
    if (Old(end, rows) == 0 || table_.Resumes(item.sequence)) return;
    Duplicate(target.ReinterpretCast<float>(), 0.0f, Old(end, rows) * kWideRow / sizeof(float));
    Barrier();
  }

  __aicore__ inline GmRows Values(const Item& item) const { return out_.Rows(item.tokens, kKeyDim); }

  // After the last token, and at the checkpoint. The item's own inputs must have been requested before.
  template <typename Ports>
  __aicore__ inline void SaveStates(Ports& ports, const Item& item) const {
    if (!isGiven || item.before > 0) return;
    const int64_t checkpoint = table_.Checkpoint(item.sequence), copy = table_.CheckpointSlot(item.sequence);
    const int64_t ends[] = {item.length, checkpoint}, slots[] = {table_.Slot(item.sequence), copy};
    const uint32_t states =
        (checkpoint > 0 && checkpoint <= item.length && pool_.Holds(copy) ? 2 : 1) * kParts;

    const Raw raw = ports.inQueue.template Acquire<uint8_t>();
    for (uint32_t i = 0; i < states; ++i)
      Copy(raw[i * kStateBytes], Part(i % kParts), item, ends[i / kParts], kConvStateRows);
    ports.inQueue.HandOver();
    for (uint32_t i = 0; i < states; ++i) Clear(raw[i * kStateBytes], item, ends[i / kParts], kConvStateRows);
    DataCopy(ports.outQueue.template Acquire<uint8_t>(), raw, states * kStateBytes);
    ports.inQueue.Recycle();

    ports.outQueue.Publish();
    const Raw saved = ports.outQueue.template Receive<uint8_t>();
    for (uint32_t i = 0; i < states; ++i)
      CopyOut(State(slots[i / kParts], Part(i % kParts), item), saved[i * kStateBytes]);
    ports.outQueue.Release();
  }

  const bool isGiven;

 private:
  // How many of the rows lie before the sequence.
  __aicore__ static inline uint32_t Old(int64_t end, uint32_t rows) {
    return Greater<int64_t>(rows - end, 0);
  }

  __aicore__ inline uint32_t Column(Part part, const Item& item) const {
    return (part * heads_ + item.tokens.head) * kKeyDim;
  }
  __aicore__ inline GmRows State(int64_t slot, Part part, const Item& item) const {
    return pool_.Rows(slot, 0, 0, kConvStateRows, kKeyDim, Column(part, item));
  }

  const KdaInputs& inputs_;
  const TokenTensor& out_;
  const SlotTable& table_;
  const Bytes weight_;
  const StatePool pool_;
  const uint32_t heads_;
};

}  // namespace chunk
}  // namespace k3
