// What happens to a task's tokens before they meet the state, and after.
#pragma once

#include "tasks.h"
#include "ub_plan.h"

namespace k3 {
namespace decode {

// Rows in the UB that are `pitch` floats apart.
struct Outputs {
  Floats data;
  uint32_t pitch;
};

class TokenStage {
 public:
  __aicore__ inline TokenStage(const Addresses& at, const KdaDecodeTiling& tiling)
      : tiling_(tiling),
        inputs_(at.kda, tiling.kda),
        outputGate_(at.outputGate, tiling.outputGate),
        convState_(at.convState, tiling.convState),
        convWeight_(Global(at.convWeight)),
        normWeight_(Global(at.normWeight)) {}

  __aicore__ inline void Prefetch(const Task& task) {
    waiting_ = task.live;
    if (!task.live) return;
    const TokenRange& range = task.tokens;
    const Raw raw = toVector_.Acquire<uint8_t>();
    toConvState_.Acquire<uint8_t>();
    for (uint32_t part = 0; part < kParts; ++part) {
      const Raw x = raw[kRawInputs + Place(part) * kBfloat16Row];
      CopyIn(x, ConvState(task, part, task.ConvStateRow(), kConvStateRows), kInputGap);
      if (range.count == 0) continue;
      CopyIn(x[kConvStateRows * kInputBytes],
             inputs_.q.Rows(range, kKeyDim, part * tiling_.kda.heads * kKeyDim), kInputGap);
    }
    toConvState_.Publish();
    if (range.count > 0) {
      CopyIn(raw[kRawGate], inputs_.gate.input.Rows(range, kKeyDim));
      CopyIn(raw[kRawBetas], inputs_.beta.Rows(range, 1));
      if (range.head != head_) CopyWeights(raw, task);
    }
    toVector_.Publish();
  }

  // Leaves k, q and v in Qkv, and fills Decays and Betas. A form may do this early, once it has used them.
  __aicore__ inline void Prepare(const Task& task) {
    if (!waiting_) return;
    waiting_ = false;
    const uint32_t count = task.tokens.count;
    SaveConvState(task);
    const Raw raw = toVector_.Receive<uint8_t>();
    if (count > 0) {
      Barrier();
      ConvolveQkv(Qkv::Get(), raw[kRawInputs], raw[kRawTaps].ReinterpretCast<float>(), count, Scratch::Get());
      ActivateGates(Decays::Get(), Betas::Get(), inputs_, raw[kRawGate], raw[kRawBetas], raw[kRawConstants],
                    count, Scratch::Get());
    }
    toVector_.Release();
    if (count == 0) return;
    L2Norm(Qkv::Get(), 2 * count, Scratch::Get());
    Barrier();
  }

  __aicore__ inline void RequestOutputGates(const Task& task) {
    const Raw raw = gates_.Acquire<uint8_t>();
    CopyIn(raw[kRowBytes], outputGate_.Rows(task.tokens, kKeyDim));
    if (!hasNormWeight_) CopyIn(raw, Dense(normWeight_, kRowBytes));
    hasNormWeight_ = true;
    gates_.Publish();
  }

  // RMSNorm(o) * weight * sigmoid(gate). The queries went unscaled, which only the epsilon can tell.
  __aicore__ inline void GatedRmsNorm(const Raw& out, const Outputs& o, uint32_t count) {
    constexpr float kRootOfDim = 11.313708498984761f;
    const float epsilon = tiling_.normEpsilon * static_cast<float>(int32_t{kKeyDim * kKeyDim});
    const Raw raw = gates_.Receive<uint8_t>();
    GatedNorm(out, o.data, o.pitch, raw[kRowBytes], raw.ReinterpretCast<float>(), count, kRootOfDim, epsilon,
              Scratch::Get());
    gates_.Release();
  }

 private:
  static constexpr uint32_t kParts = 3;
  static constexpr uint32_t kInputBytes = kQkvWidth * sizeof(bfloat16_t);
  static constexpr uint32_t kInputGap = (kInputBytes - kBfloat16Row) / kBlockBytes;

  // The projection has q, k and v, and the UB has k, q and v.
  __aicore__ static inline uint32_t Place(uint32_t part) { return part < 2 ? 1 - part : part; }

  __aicore__ inline uint32_t Column(const Task& task, uint32_t part) const {
    return (part * tiling_.kda.heads + task.tokens.head) * kKeyDim;
  }

  __aicore__ inline GmRows ConvState(const Task& task, uint32_t part, uint32_t first, uint32_t rows) const {
    return Moved(convState_.Rows(task.home, 0, first, rows, kKeyDim, Column(task, part)),
                 task.layer.convState);
  }

  // They stay in the slot for as long as the core's tasks have the same head.
  __aicore__ inline void CopyWeights(const Raw& raw, const Task& task) {
    const int64_t tapStride = int64_t{kParts} * tiling_.kda.heads * kRowBytes;
    for (uint32_t part = 0; part < kParts; ++part) {
      CopyIn(raw[kRawTaps + Place(part) * kRowBytes],
             {convWeight_[Column(task, part) * sizeof(float)], kTaps, kRowBytes, tapStride},
             (kParts - 1) * kRowBlocks);
    }
    head_ = task.tokens.head;
    inputs_.gate.CopyConstants(raw[kRawConstants], head_);
  }

  // The first token is always accepted, so the oldest input can go. The next step picks three of the rest.
  __aicore__ inline void SaveConvState(const Task& task) {
    const uint32_t dropped = Lesser<uint32_t>(task.tokens.count, 1);
    const Raw kept = toConvState_.Receive<uint8_t>()[kRawInputs + dropped * kInputBytes];
    for (uint32_t part = 0; part < kParts; ++part) {
      CopyOut(ConvState(task, part, 0, kConvStateRows + task.tokens.count - dropped),
              kept[Place(part) * kBfloat16Row], kInputGap);
    }
    toConvState_.Release();
  }

  const KdaDecodeTiling& tiling_;
  const KdaInputs inputs_;
  const TokenTensor outputGate_;
  const StatePool convState_;
  Bytes convWeight_, normWeight_;
  // The one slot has two readers.
  InQueue<TokensIn, kTokensEvent> toVector_;
  Channel<TokensIn, HardEvent::MTE2_MTE3, HardEvent::MTE3_MTE2, kTokensEvent> toConvState_;
  InQueue<GatesIn, kLateEvent> gates_;
  int32_t head_ = -1;
  bool hasNormWeight_ = false;
  bool waiting_ = false;  // whether the slot has a task that is not yet prepared
};

}  // namespace decode
}  // namespace k3
