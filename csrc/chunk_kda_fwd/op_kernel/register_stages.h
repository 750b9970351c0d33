// The vector stages in A5's registers, for a bounded gate in bfloat16. operands.h explains the operands.
// Each stage takes one slot of inputs, which loads during the stage before it.
#pragma once

#include "norm_stage.h"
#include "register_solve.h"

namespace k3 {
namespace chunk {

class RegisterStages {
  static constexpr uint32_t kTileBytes = kChunk * kWideRow;
  using Inputs = InUb<0, 3 * kTileBytes + Gate::kConstantBytes, 2>;
  using Outputs = InUb<Inputs::kEnd, kRightRows * kWideRow, 2>;
  // Kend stays here until its item is solved, one step later.
  using Keys = InUb<Outputs::kEnd, kChunk * kRowBytes, 2>;
  using Across = InUb<Keys::kEnd, kBlocks * kRowBytes>;
  using Decayed = InUb<Across::kEnd, kRowBytes>;
  using Scales = InUb<Decayed::kEnd, 2 * kChunk * sizeof(float), 2>;
  static_assert(kChunk * kSolvedRow * sizeof(bfloat16_t) <= Outputs::kBytes);

 public:
  __aicore__ inline RegisterStages(const KdaInputs& inputs, const NormInputs& norm, const KdaArguments& kda)
      : inputs_(inputs), norm_(norm), kda_(kda) {}

  __aicore__ static inline Floats Spare() { return Keys::Get(); }

  // Solve loads only the blocks that the cube writes, but reads whole rows.
  __aicore__ inline void ClearScores(const Workspace&, uint32_t) {
    for (uint32_t slot = 0; slot < Inputs::kSlots; ++slot) {
      ports.inQueue.Acquire<float>();
      ports.inQueue.Publish();
      Duplicate(ports.inQueue.Receive<float>(), 0.0f, kLeftRows * kChunk);
      ports.inQueue.Release();
    }
  }

  __aicore__ inline void Operands(const Item& item, int32_t step) {
    const TokenRange& range = item.tokens;
    const Raw slot = ports.inQueue.Acquire<uint8_t>();
    CopyIn(slot, inputs_.KeyRows(inputs_.q, range));
    CopyIn(slot[kTileBytes], inputs_.KeyRows(inputs_.k, range));
    CopyIn(slot[2 * kTileBytes], inputs_.gate.input.Rows(range, kKeyDim));
    inputs_.gate.CopyConstants(slot[3 * kTileBytes], range.head);
    ports.inQueue.Publish();

    const Floats floats = ports.inQueue.Receive<float>(), keys = Keys::Get(step % 2);
    const Floats aLog = floats[3 * kTileBytes / sizeof(float)], bias = aLog[kBlockFloats];
    // A short chunk is completed with tokens that change nothing.
    ZeroTail(slot, range);
    ZeroTail(slot[kTileBytes], range);
    if (range.count < kChunk) Duplicate(keys[range.count * kKeyDim], 1.0f, (kChunk - range.count) * kKeyDim);
    if (!kda_.gate.hasBias) Duplicate(bias, 0.0f, kKeyDim);
    Duplicate(Decayed::Get(), 1.0f / kLift, kKeyDim);
    Scale(Scales::Get(0), Tile(slot, 0), kda_.scale);
    Scale(Scales::Get(1), Tile(slot, 1), 1.0f);
    Barrier();
    asc_vf_call<Decays>(Address(keys), Tile(slot, 2), Address(aLog), Address(bias),
                        static_cast<uint16_t>(range.count), kda_.gate.lowerBound);

    for (uint32_t row = 0; row < kChunk; row += kChunk / 2) StoreLeft(item, slot, keys, row);
    ports.inQueue.Release();

    asc_vf_call<RightOperands>(Output(), Address(keys), Address(Across::Get()));
    ports.outQueue.Send(Matrix(item.staging[kLeftRows * kWideRow], kRightRows, kWideRow));
    asc_vf_call<DecayDiagonals>(Output(), Address(Decayed::Get()));
    ports.outQueue.Send(DecayOf(item.pack));
  }

  __aicore__ inline void Solve(const Item& item, int32_t step) {
    const Raw slot = ports.inQueue.Acquire<uint8_t>(), beta = slot[2 * kTileBytes];
    for (uint32_t first = 0; first < kChunk; first += kBlock) {
      constexpr uint32_t kRow = kLeftRows * sizeof(float);
      const uint32_t skipped = 2 * first * sizeof(float), at = first * kRow + skipped;
      CopyIn(slot[at], {item.staging[kStagingScores + at], kBlock, kRow - skipped, kRow},
             skipped / kBlockBytes);
    }
    CopyIn(beta, inputs_.beta.Rows(item.tokens, 1));
    ports.inQueue.Publish();

    const Floats scores = ports.inQueue.Receive<float>(), minusBeta = Scales::Get();
    const Floats scratch = beta[kChunk * kBlockBytes].ReinterpretCast<float>();
    inputs_.ActivateBeta(minusBeta, kChunk, beta, item.tokens.count, scratch);
    Muls(minusBeta, minusBeta, -1.0f, kChunk);
    Barrier();
    asc_vf_call<Substitute>(Output(), Address(Keys::Get(step % 2)), Address(scores), Address(minusBeta));
    ports.inQueue.Release();
    ports.outQueue.Send(InPack(item.pack, kPackZ, kSolvedRow * sizeof(bfloat16_t)));
  }

  __aicore__ inline void Norm(const TokenRange& range) {
    const Raw slot = ports.inQueue.Acquire<uint8_t>();
    CopyIn(slot, norm_.out.Rows(range, kKeyDim));
    CopyIn(slot[kTileBytes], norm_.gate.Rows(range, kKeyDim));
    CopyIn(slot[2 * kTileBytes], Dense(norm_.weight, kRowBytes));
    ports.inQueue.Publish();

    const Floats weight = ports.inQueue.Receive<float>()[2 * kTileBytes / sizeof(float)];
    ZeroTail(slot, range);
    asc_vf_call<RowScales>(Address(Scales::Get()), Tile(slot, 0), kRootOfKeyDim,
                           norm_.epsilon * kKeyDimAsFloat);
    asc_vf_call<ScaleAndGate>(Output(), Tile(slot, 0), Tile(slot, 1), Address(Scales::Get()), Address(weight),
                              static_cast<uint16_t>(range.count));
    ports.inQueue.Release();
    ports.outQueue.Send(norm_.out.Rows(range, kKeyDim));
  }

  struct {
    InQueue<Inputs> inQueue;
    OutQueue<Outputs> outQueue;
  } ports;

 private:
  __aicore__ static inline UbHalves Tile(const Raw& slot, uint32_t index) {
    return Address(slot[index * kTileBytes].ReinterpretCast<bfloat16_t>());
  }
  __aicore__ inline UbHalves Output() { return Address(ports.outQueue.Acquire<bfloat16_t>()); }

  __aicore__ static inline void ZeroTail(const Raw& tile, const TokenRange& range) {
    if (range.count == kChunk) return;
    Duplicate(tile[range.count * kWideRow].ReinterpretCast<float>(), 0.0f,
              (kChunk - range.count) * kWideRow / sizeof(float));
    Barrier();
  }

  __aicore__ inline void Scale(const Floats& scales, UbHalves x, float scale) const {
    if (kda_.l2Norm) return asc_vf_call<RowScales>(Address(scales), x, scale, kL2Epsilon);
    Duplicate(scales, scale, kChunk);
  }

  // Half of the chunk, from token `row`.
  __aicore__ inline void StoreLeft(const Item& item, const Raw& slot, const Floats& keys, uint32_t row) {
    const uint32_t at = row * kKeyDim;
    const UbHalves left = Output();
    asc_vf_call<LeftOperands>(left, left + kTileFloats, Address(keys[at]),
                              Address(Across::Get()[at / kBlock]), Address(Decayed::Get()),
                              Tile(slot, 0) + at, Tile(slot, 1) + at, Address(Scales::Get(0)[row]),
                              Address(Scales::Get(1)[row]));
    ports.outQueue.Publish();
    const Raw both = ports.outQueue.Receive<uint8_t>();
    CopyOut(Dense(item.staging[row * 2 * kWideRow], kTileBytes), both);
    CopyOut(InPack(item.pack, kPackQueries, 2 * kWideRow).Slice(row, kChunk / 2), both[kTileBytes]);
    ports.outQueue.Release();
  }

  const KdaInputs& inputs_;
  const NormInputs& norm_;
  const KdaArguments& kda_;
};

}  // namespace chunk
}  // namespace k3
