// What happens to a task's tokens before they meet the state, and after.
#pragma once

#include "common/conv.h"
#include "tasks.h"
#include "ub_plan.h"

namespace k3 {
namespace decode {

struct Addresses {
  KdaAddresses kda;
  GM_ADDR outputGate;
  GM_ADDR convWeight;
  GM_ADDR normWeight;
  GM_ADDR convState;
  GM_ADDR records;
  GM_ADDR accepted;
  GM_ADDR workspace;
};

class TokenStage {
 public:
  __aicore__ inline TokenStage(const Addresses& at, const KdaDecodeTiling& tiling, OutQueue<Out>& outQueue)
      : tiling_(tiling),
        outQueue_(outQueue),
        inputs_(at.kda, tiling.kda),
        outputGate_(at.outputGate, tiling.outputGate),
        out_(at.kda.out, tiling.kda.out),
        convState_(at.convState, tiling.convState),
        convWeight_(Global(at.convWeight)),
        normWeight_(Global(at.normWeight)) {}

  __aicore__ inline void Prefetch(const Task& task) {
    if (task.part == Part::kEarlyRecords) return;
    const Raw raw = inQueue_.Acquire<uint8_t>();
    const TokenRange& range = task.tokens;
    const int64_t tapStride = int64_t{kParts} * tiling_.kda.heads * kRowBytes;
    for (uint32_t part = 0; part < kParts; ++part) {
      const uint32_t column = Column(task, part);
      const Raw inputs = raw[kRawInputs + part * kRawPartBytes];
      CopyIn(raw[kRawTaps + part * kTaps * kRowBytes],
             {convWeight_[column * sizeof(float)], kTaps, kRowBytes, tapStride});
      CopyIn(inputs, EarlierInputs(task, part));
      if (range.count == 0) continue;
      CopyIn(inputs[kConvStateRows * kNarrowRow],
             inputs_.q.Rows(range, kKeyDim, Column(task, part) - Column(task, 0)));
    }
    if (range.count > 0) {
      CopyIn(raw[kRawGate], inputs_.gate.input.Rows(range, kKeyDim));
      CopyIn(raw[kRawOutputGate], outputGate_.Rows(range, kKeyDim));
      CopyIn(raw[kRawNormWeight], Dense(normWeight_, kRowBytes));
      CopyIn(raw[kRawBetas], inputs_.beta.Rows(range, 1));
      inputs_.gate.CopyConstants(raw[kRawConstants], range.head);
    }
    inQueue_.Publish();
  }

  // Leaves the records with v in place of u, k and q decayed from the first token, and Akk and Aqk.
  __aicore__ inline void Prepare(const Task& task) {
    if (task.part == Part::kEarlyRecords) return;
    const Raw raw = inQueue_.Receive<uint8_t>();
    const uint32_t count = task.tokens.count, size = count * kKeyDim;
    SaveConvState(task, raw);
    if (count == 0) {
      inQueue_.Release();
      return;
    }
    // The state is not here yet, so its buffer holds k and q, the values and the output gates in a row,
    // and one sigmoid serves the SiLU of the first two and the gating of the norm's weight.
    const RecordView records{Records::Get(), count};
    const Floats x = State::Get(), numerators = x[4 * kTokens * kKeyDim], scratch = Scratch::Get();
    ConvolveParts(x, raw, count);
    ToFloats(x[3 * size], raw[kRawOutputGate], sizeof(bfloat16_t), size);
    ToFloats(records.Decay(), raw[kRawGate], sizeof(bfloat16_t), size);
    inputs_.gate.ToDecay(records.Decay(), count, raw[kRawConstants], scratch);
    inputs_.ActivateBeta(KqS::Get(), kTokens, raw[kRawBetas], count, scratch);
    ToColumn(Betas::Get(), KqS::Get(), count);
    // Scores are broadcast eight at a time.
    Duplicate(Scores::Get(), 0.0f, count * 2 * kTokens);
    DataCopy(numerators, x, 3 * size);
    Duplicate(numerators[3 * size], 1.0f, size);
    MulBySigmoid(x, numerators, 4 * size, scratch);
    Barrier();
    MulByRow(OutputGates::Get(), x[3 * size], raw[kRawNormWeight].ReinterpretCast<float>(), count);
    inQueue_.Release();

    DataCopy(records.Update(), x[2 * size], size);
    Normalise(x, 2 * count, 1.0f, kL2Epsilon, scratch);
    Barrier();
    DataCopy(Kq::Get(), x, 2 * size);
    TakeAlternateRows(records.Key(), x, count);
    Barrier();
    ComputeScores(records);
  }

  // RMSNorm(o) * weight * sigmoid(gate). The queries went unscaled, which only the epsilon can tell.
  __aicore__ inline void GatedRmsNorm(const Task& task) {
    constexpr float kRootOfDim = 11.313708498984761f;
    const uint32_t count = task.tokens.count;
    const Floats o = Kq::Get();
    TakeAlternateRows(o, KqS::Get()[kKeyDim], count);
    Barrier();
    Normalise(o, count, kRootOfDim, tiling_.normEpsilon * static_cast<float>(int32_t{kKeyDim * kKeyDim}),
              Scratch::Get());
    Barrier();
    Mul(o, o, OutputGates::Get(), count * kKeyDim);
    Barrier();
    outQueue_.Store(out_.Rows(task.tokens, kKeyDim), o, sizeof(bfloat16_t));
  }

 private:
  __aicore__ inline uint32_t Column(const Task& task, uint32_t part) const {
    return (part * tiling_.kda.heads + task.head) * kKeyDim;
  }

  // The three that the convolution needs before the task's first token.
  __aicore__ inline GmRows EarlierInputs(const Task& task, uint32_t part) const {
    if (task.part == Part::kFirstTokens) {
      return convState_.Rows(task.home, 0, task.ConvStateRow(), kConvStateRows, kKeyDim, Column(task, part));
    }
    const TokenRange earlier{0, task.tokens.first - kConvStateRows, kConvStateRows, task.head};
    return inputs_.q.Rows(earlier, kKeyDim, Column(task, part) - Column(task, 0));
  }

  // The first token is always accepted, so the oldest input can go. The next step picks three of the rest.
  // The later tokens go behind those that are there.
  __aicore__ inline void SaveConvState(const Task& task, const Raw& raw) {
    const bool later = task.part == Part::kLaterTokens;
    const uint32_t dropped = later ? kConvStateRows : Lesser<uint32_t>(task.tokens.count, 1);
    const uint32_t firstRow = later ? kConvStateRows - 1 + kTokens : 0;
    const uint32_t rows = kConvStateRows + task.tokens.count - dropped;
    const Raw kept = outQueue_.Acquire<uint8_t>();
    DataCopy(kept, raw[kRawInputs + dropped * kNarrowRow],
             DataCopyParams(kParts, rows * kNarrowRow / kBlockBytes,
                            (kRawPartBytes - rows * kNarrowRow) / kBlockBytes, 0));
    outQueue_.HandOver();
    for (uint32_t part = 0; part < kParts; ++part) {
      CopyOut(convState_.Rows(task.home, 0, firstRow, rows, kKeyDim, Column(task, part)),
              kept[part * rows * kNarrowRow]);
    }
    outQueue_.Recycle();
  }

  // Writes each token's key and query, and after them all the values.
  __aicore__ static inline void ConvolveParts(const Floats& y, const Raw& raw, uint32_t count) {
    for (uint32_t part = 0; part < kParts; ++part) {
      const Floats x = Scratch::Get()[part * (kConvStateRows + kTokens) * kKeyDim];
      const Floats taps = raw[kRawTaps + part * kTaps * kRowBytes].ReinterpretCast<float>();
      ToFloats(x, raw[kRawInputs + part * kRawPartBytes], sizeof(bfloat16_t),
               (kConvStateRows + count) * kKeyDim);
      const uint32_t firstRow = part < 2 ? 1 - part : 2 * count;
      Convolve(y[firstRow * kKeyDim], (part < 2 ? 2 : 1) * kKeyDim, x, taps, count, kKeyDim);
    }
  }

  // From the last token back, each k and q from token j on meets key j, and then takes on its decay.
  __aicore__ static inline void ComputeScores(const RecordView& records) {
    for (uint32_t j = records.count; j-- > 0;) {
      const Floats later = Kq::Get()[2 * j * kKeyDim];
      const uint32_t rows = 2 * (records.count - j);
      Dots(Scores::Get()[j * 2 * kTokens], later, records.Key(j), 0, rows, Scratch::Get());
      MulByRow(later, later, records.Decay(j), rows);
      Barrier();
    }
  }

  const KdaDecodeTiling& tiling_;
  OutQueue<Out>& outQueue_;
  const KdaInputs inputs_;
  const TokenTensor outputGate_, out_;
  const StatePool convState_;
  Bytes convWeight_, normWeight_;
  InQueue<TokensIn, StatesIn::kSlots> inQueue_;
};

}  // namespace decode
}  // namespace k3
