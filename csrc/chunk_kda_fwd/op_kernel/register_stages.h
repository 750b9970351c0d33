// The vector stages in A5's registers, for a bounded gate in bfloat16. operands.h explains the operands.
// Each stage takes one slot of inputs, which loads during the stage before it. The convolution takes one
// more.
#pragma once

#include "conv_inputs.h"
#include "cube_memory.h"
#include "norm_stage.h"
#include "register_solve.h"

namespace k3 {
namespace chunk {

class RegisterStages {
  static constexpr uint32_t kTileBytes = kChunk * kWideRow;
  using Inputs = InUb<0, 3 * kTileBytes + Gate::kConstantBytes, 2>;
  using Outputs = InUb<Inputs::kEnd, kRightStride * kWideRow, 2>;
  // Kend stays here until its item is solved, one step later.
  using Keys = InUb<Outputs::kEnd, kChunk * kRowBytes, 2>;
  using Across = InUb<Keys::kEnd, kBlocks * kRowBytes>;
  using Decayed = InUb<Across::kEnd, kRowBytes>;
  // Of the queries and then of the keys.
  using Scales = InUb<Decayed::kEnd, 2 * kChunk * sizeof(float)>;
  using Squares = InUb<Scales::kEnd, Scales::kBytes>;
  using MinusBeta = InUb<Squares::kEnd, kChunk * kBlockBytes>;
  static_assert(kChunk * kSolvedRow * sizeof(bfloat16_t) <= Outputs::kBytes);

 public:
  __aicore__ inline RegisterStages(const KdaInputs& inputs, const ConvInputs& conv, const NormInputs& norm,
                                   const KdaArguments& kda, uint32_t side)
      : inputs_(inputs),
        conv_(conv),
        norm_(norm),
        kda_(kda),
        operands_(chunk::Operands::Get<bfloat16_t>(side)) {}

  __aicore__ static inline Floats Spare() { return Keys::Get(); }

  // Solve loads only the blocks that the cube writes, but reads whole rows. So does a short chunk's
  // convolution.
  __aicore__ inline void ClearScores(const Workspace&, uint32_t) {
    for (uint32_t slot = 0; slot < Inputs::kSlots; ++slot) {
      ports.inQueue.Acquire<float>();
      ports.inQueue.Publish();
      Duplicate(ports.inQueue.Receive<float>(), 0.0f, Inputs::kBytes / sizeof(float));
      ports.inQueue.Release();
    }
  }

  __aicore__ inline void Operands(const Item& item, int32_t step) {
    const TokenRange& range = item.tokens;
    const Tiles tiles = conv_.isGiven ? LoadAndConvolve(item) : Load(range);
    const Floats keys = Keys::Get(step % 2);
    // A short chunk is completed with tokens that change nothing.
    ZeroTail(tiles.q, range, kWideRow);
    ZeroTail(tiles.k, range, kWideRow);
    if (range.count < kChunk) Duplicate(keys[range.count * kKeyDim], 1.0f, (kChunk - range.count) * kKeyDim);
    ClearSquares(range);
    if (!kda_.l2Norm) {
      Duplicate(Scales::Get(), kda_.scale, kChunk);
      Duplicate(Scales::Get()[kChunk], 1.0f, kChunk);
      Barrier();
    }
    kda_.l2Norm ? Activate<true>(tiles, keys, range) : Activate<false>(tiles, keys, range);
    if (conv_.isGiven) ports.inQueue.Release();

    for (uint32_t row = 0; row < kChunk; row += kChunk / 2) StoreLeft(item, tiles, keys, row);

    asc_vf_call<RightOperands>(Output(), Address(keys), Address(Across::Get()));
    ports.outQueue.Publish();
    const Halves right = ports.outQueue.Receive<bfloat16_t>();
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const uint32_t first = RightStart(block, kda_.gate);
      CopyToCube(first, CubeReach(block, kda_.gate), right[(first - kLeftRows) * kBlock], kRightStride);
    }
    ports.outQueue.Release();
    ports.inQueue.Release();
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

    const Floats scores = ports.inQueue.Receive<float>(), minusBeta = MinusBeta::Get();
    ZeroTail(beta, item.tokens, kBlockBytes);
    inputs_.beta.ElementBytes() == sizeof(float) ? ActivateBeta<float>(beta) : ActivateBeta<bfloat16_t>(beta);
    asc_vf_call<Substitute>(Output(), Address(Keys::Get(step % 2)), Address(scores), Address(minusBeta));
    ports.inQueue.Release();
    ports.outQueue.Send(SolvedOf(item.pack));
  }

  __aicore__ inline void Norm(const TokenRange& range) {
    const Raw slot = ports.inQueue.Acquire<uint8_t>();
    CopyIn(slot, norm_.out.Rows(range, kKeyDim));
    CopyIn(slot[kTileBytes], norm_.gate.Rows(range, kKeyDim));
    CopyIn(slot[2 * kTileBytes], Dense(norm_.weight, kRowBytes));
    ports.inQueue.Publish();

    const Floats weight = ports.inQueue.Receive<float>()[2 * kTileBytes / sizeof(float)];
    ClearSquares(range);
    asc_vf_call<NormAndGate>(Output(), Address(Scales::Get()), Address(Squares::Get()), Tile(slot),
                             Tile(slot[kTileBytes]), Address(weight), kRootOfKeyDim,
                             norm_.epsilon * kKeyDimAsFloat, static_cast<uint16_t>(range.count));
    ports.inQueue.Release();
    ports.outQueue.Send(norm_.out.Rows(range, kKeyDim));
  }

  struct {
    InQueue<Inputs> inQueue;
    OutQueue<Outputs> outQueue;
  } ports;

 private:
  // In the slots of inputs. The gate's constants follow it.
  struct Tiles {
    Raw q, k, gate;
  };
  // What the convolution needs of q, k or v: the tokens before the chunk, the chunk, and the taps.
  static constexpr uint32_t kConvTaps = ConvInputs::kStateBytes + kTileBytes;
  static constexpr uint32_t kConvBytes = kConvTaps + ConvInputs::kTapBytes;

  __aicore__ inline void CopyGate(const Raw& target, const TokenRange& range) const {
    CopyIn(target, inputs_.gate.input.Rows(range, kKeyDim));
    inputs_.gate.CopyConstants(target[kTileBytes], range.head);
  }

  __aicore__ inline Tiles Load(const TokenRange& range) {
    const Raw slot = ports.inQueue.Acquire<uint8_t>();
    const Tiles tiles{slot, slot[kTileBytes], slot[2 * kTileBytes]};
    CopyIn(tiles.q, inputs_.KeyRows(inputs_.q, range));
    CopyIn(tiles.k, inputs_.KeyRows(inputs_.k, range));
    CopyGate(tiles.gate, range);
    ports.inQueue.Publish();
    ports.inQueue.Receive<uint8_t>();
    return tiles;
  }

  // The first slot has the values and the gate, and is free sooner than that of the queries and keys.
  __aicore__ inline Tiles LoadAndConvolve(const Item& item) {
    const Raw v = ports.inQueue.Acquire<uint8_t>();
    CopyConvInputs(v, ConvInputs::kV, item);
    CopyGate(v[kConvBytes], item.tokens);
    ports.inQueue.Publish();
    const Raw q = ports.inQueue.Acquire<uint8_t>(), k = q[kConvBytes];
    CopyConvInputs(q, ConvInputs::kQ, item);
    CopyConvInputs(k, ConvInputs::kK, item);
    ports.inQueue.Publish();

    Convolve(Output(), ports.inQueue.Receive<uint8_t>(), item);
    ports.outQueue.Send(conv_.Values(item));
    Convolve(Tile(q), ports.inQueue.ReceiveNext<uint8_t>(), item);
    Convolve(Tile(k), k, item);
    return {q, k, v[kConvBytes]};
  }

  __aicore__ inline void CopyConvInputs(const Raw& target, ConvInputs::Part part, const Item& item) const {
    const uint32_t count = item.tokens.count;
    conv_.Copy(target, part, item, item.before + count, kConvStateRows + count);
    conv_.CopyTaps(target[kConvTaps], part, item);
  }

  // In whole groups of four tokens, which load each input once. So `y` may replace the inputs.
  __aicore__ inline void Convolve(UbHalves y, const Raw& inputs, const Item& item) const {
    const uint32_t count = item.tokens.count;
    conv_.Clear(inputs, item, item.before + count, kConvStateRows + count);
    asc_vf_call<reg::ConvolveStrips<Row, bfloat16_t>>(
        y, kKeyDim, Tile(inputs), Address(inputs[kConvTaps].ReinterpretCast<float>()), kKeyDim,
        static_cast<uint16_t>(DivideUp<uint32_t>(count, kTaps) * kTaps), uint16_t{1});
  }

  __aicore__ static inline UbHalves Tile(const Raw& raw) {
    return Address(raw.ReinterpretCast<bfloat16_t>());
  }
  __aicore__ inline UbHalves Output() { return Address(ports.outQueue.Acquire<bfloat16_t>()); }

  __aicore__ static inline void ZeroTail(const Raw& rows, const TokenRange& range, uint32_t rowBytes) {
    if (range.count == kChunk) return;
    Duplicate(rows[range.count * rowBytes].ReinterpretCast<float>(), 0.0f,
              (kChunk - range.count) * rowBytes / sizeof(float));
    Barrier();
  }

  // The scales of all 64 rows are computed, also in a short chunk.
  __aicore__ static inline void ClearSquares(const TokenRange& range) {
    if (range.count == kChunk) return;
    Duplicate(Squares::Get(), 0.0f, 2 * kChunk);
    Barrier();
  }

  template <bool L2Norm>
  __aicore__ inline void Activate(const Tiles& tiles, const Floats& decays, const TokenRange& range) const {
    asc_vf_call<DecaysAndScales<L2Norm>>(
        Address(decays), Address(Decayed::Get()), Address(Scales::Get()), Address(Squares::Get()),
        Tile(tiles.q), Tile(tiles.k), Tile(tiles.gate),
        Address(tiles.gate[kTileBytes].ReinterpretCast<float>()), static_cast<uint16_t>(kda_.gate.hasBias),
        kda_.gate.lowerBound, kda_.scale, static_cast<uint16_t>(range.count));
  }

  template <typename T>
  __aicore__ inline void ActivateBeta(const Raw& raw) const {
    const UbFloats target = Address(MinusBeta::Get());
    __ubuf__ T* const source = Address(raw.ReinterpretCast<T>());
    kda_.betaSigmoid ? asc_vf_call<MinusBetas<T, true>>(target, source, kda_.betaScale)
                     : asc_vf_call<MinusBetas<T, false>>(target, source, kda_.betaScale);
  }

  // These rows of the operands are a matrix of their own in L1.
  __aicore__ inline void CopyToCube(uint32_t first, uint16_t rows, const Halves& source,
                                    uint16_t stride) const {
    DataCopy(operands_[first * kKeyDim], source, DataCopyParams(kKeyDim / kBlock, rows, stride - rows, 0));
  }

  // Half of the chunk, from token `row`.
  __aicore__ inline void StoreLeft(const Item& item, const Tiles& tiles, const Floats& keys, uint32_t row) {
    constexpr uint32_t kPacked = kLeftStride * kKeyDim, kDiagonals = kPacked + kTileFloats;
    const uint32_t at = row * kKeyDim;
    const UbHalves left = Output();
    asc_vf_call<LeftOperands>(left, left + kPacked, Address(keys[at]), Address(Across::Get()[at / kBlock]),
                              Address(Decayed::Get()), Tile(tiles.q) + at, Tile(tiles.k) + at,
                              Address(Scales::Get()[row]));
    if (row > 0) asc_vf_call<DecayDiagonals>(left + kDiagonals, Address(Decayed::Get()));
    ports.outQueue.Publish();
    const Halves both = ports.outQueue.Receive<bfloat16_t>();
    CopyOut(QueriesAndKeysOf(item.pack).Slice(row, kChunk / 2), both[kPacked].ReinterpretCast<uint8_t>());
    if (row > 0) CopyOut(DecayOf(item.pack), both[kDiagonals].ReinterpretCast<uint8_t>());
    for (uint32_t first = 0; first < kLeftRows / 2; first += 2 * kBlock)
      CopyToCube(2 * row + first, 2 * kBlock, both[first * kBlock], kLeftStride);
    ports.outQueue.Release();
  }

  const KdaInputs& inputs_;
  const ConvInputs& conv_;
  const NormInputs& norm_;
  const KdaArguments& kda_;
  const Halves operands_;
};

}  // namespace chunk
}  // namespace k3
