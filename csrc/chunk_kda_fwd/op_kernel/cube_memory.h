// The cube core's buffers, which the preparation and the scan share.
#pragma once

#include "common/cube.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

using Identities = InL1<0, kChunk * kNarrowRow>;
using FloatIdentity = InL1<Identities::kEnd, kFractalSize * sizeof(float)>;
// What Score needs of one item, or Kend of two.
using Operands = InL1<FloatIdentity::kEnd, (kLeftRows + kRightRows) * kWideRow, 2>;
// A pack and its values, or a unit's first state.
using Packs = InL1<Operands::kEnd, kPackBytes + kChunk * kWideRow, 3>;
// W and Aqk of two items. Where there is a Fold, they take the place of the third pack.
using Squares = InL1<Packs::kEnd - Packs::kBytes, 2 * 2 * kSplitSquareBytes>;
static_assert(Squares::kEnd <= Packs::kEnd);
// Sums that come back as factors.
using Kept = InL1<Packs::kEnd, kChunk * kWideRow, 2>;

template <uint32_t Start, uint32_t Bytes, uint32_t Slots = 1>
using InL0A = Region<TPosition::A2, kL0ABytes, Start, Bytes, Slots>;
template <uint32_t Start, uint32_t Bytes, uint32_t Slots = 1>
using InL0B = Region<TPosition::B2, kL0BBytes, Start, Bytes, Slots>;
using Sums = InL0C<0, kTileFloats * sizeof(float), 2>;

// The first of two events from FIX to MTE1, for the slots of Kept. And the first event that neither those,
// the sums nor Score beside Join use.
constexpr int32_t kResultKept = 0, kEvent = 2;

using Halves = LocalTensor<bfloat16_t>;

// The matrix of K columns that starts `first` such rows into `slot`.
__aicore__ inline L1Matrix Wide(const Halves& slot, uint32_t first, uint32_t rows = kChunk) {
  return L1Matrix::Nz(slot[first * kKeyDim], rows, kKeyDim);
}

// A whole NZ matrix, and a sum in L0C, is also its columns of fractals one below the other.
__aicore__ inline L1Matrix Stacked(const L1Matrix& x) {
  return {x.data, x.Size() / kFractalSide, kFractalSide, 1, 1, false, 1, 0};
}

// A split matrix is a batch: the high part and the low part, of each item in turn.
__aicore__ inline L1Matrix Square(uint32_t square, uint32_t side, uint32_t items) {
  return L1Matrix::Nz(Squares::Get<bfloat16_t>()[(2 * square + side) * 2 * kSquareFloats], kChunk, kChunk,
                      2 * items, kSquareFloats);
}
__aicore__ inline L1Matrix Part(L1Matrix split, uint32_t part) {
  split.data = split[part].data;
  split.batch /= 2;
  split.batchStep *= 2;
  return split;
}

// sum += x * sign, or with `first` sum = x * sign. x is stacked, and `sign` is the identity or its negative.
__aicore__ inline void AddStacked(const LocalTensor<float>& sum, const Halves& x, const Halves& sign,
                                  uint32_t elements, bool first) {
  Mmad(sum, x, sign, MmadParams(elements / kFractalSide, kFractalSide, kFractalSide, 0, false, first));
}

// A place in L0C: Begin, the products, HandOver, the stores, then Finish.
class Sum {
 public:
  __aicore__ inline Sum(int32_t slot) : data(Sums::Get(slot)), event_(slot) { Finish(); }
  __aicore__ inline ~Sum() { Begin(); }

  __aicore__ inline void Begin() { WaitFlag<HardEvent::FIX_M>(event_); }
  __aicore__ inline void HandOver() { Order<HardEvent::M_FIX>(event_); }
  __aicore__ inline void Finish() { SetFlag<HardEvent::FIX_M>(event_); }

  const LocalTensor<float> data;

 private:
  const int32_t event_;
};

struct CubePorts {
  __aicore__ inline CubePorts(const Workspace& workspace, const GateArguments& gate)
      : packSlots(UsesRegisters(gate) ? 3 : 2), packs(packSlots) {
    Await(kIdentitiesReady);
    LoadMatrices(Identities::Get<bfloat16_t>(), workspace.Identities());
    GmRows corner = workspace.LastRowsAsFloats();
    corner.bytes = kFractalSide * sizeof(float);
    corner.data = corner.data[corner.stride - corner.bytes];
    LoadMatrices(FloatIdentity::Get<bfloat16_t>(), corner);
  }

  // Up to 32 x 32.
  __aicore__ static inline L1Matrix MinusIdentity(uint32_t size = kFractalSide) { return Diagonal(0, size); }
  __aicore__ static inline L1Matrix Identity() { return Diagonal(kChunk / 2, kFractalSide); }

  // The cube may be three of these behind, so they take turns among four events.
  __aicore__ inline void AwaitLoads() { Order<HardEvent::MTE1_M>(kEvent + loads_++ % 4); }
  __aicore__ static inline void AwaitProducts() { Order<HardEvent::M_MTE1>(kEvents - 1); }

  Sum sums[2] = {0, 1};
  L1Queue<Operands> operands;
  L1Queue<Squares, Operands::kSlots> squares;
  const int32_t packSlots;
  L1Queue<Packs, Operands::kSlots + Squares::kSlots> packs;

 private:
  __aicore__ static inline L1Matrix Diagonal(uint32_t first, uint32_t size) {
    return L1Matrix::Nz(Identities::Get<bfloat16_t>(), kChunk, kChunk).Rows(first, size).Columns(first, size);
  }

  uint32_t loads_ = 0;
};

}  // namespace chunk
}  // namespace k3
