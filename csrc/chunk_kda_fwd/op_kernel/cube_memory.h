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
// W^T, Aqk and Akk of two items. Where there is a Fold, they take the place of the third pack.
using Squares = InL1<Packs::kEnd - Packs::kBytes, 2 * 3 * kSplitSquareBytes>;
static_assert(Squares::kEnd <= Packs::kEnd);
// Sums that come back as factors.
using Kept = InL1<Packs::kEnd, kChunk * kWideRow>;

constexpr uint32_t kSumBytes = kTileFloats * sizeof(float);

using Halves = LocalTensor<bfloat16_t>;

// The matrix of K columns that starts `first` such rows into `slot`.
__aicore__ inline L1Matrix Wide(const Halves& slot, uint32_t first, uint32_t rows = kChunk) {
  return L1Matrix::Nz(slot[first * kKeyDim], rows, kKeyDim);
}

// A whole NZ matrix, and a sum in L0C, is also its columns of fractals one below the other.
__aicore__ inline L1Matrix Stacked(const L1Matrix& x) {
  return {x.data, x.Size() / kFractalSide, kFractalSide, 1, 1, false, 1, 0};
}

// sum += x * sign, or with `first` sum = x * sign. x is stacked, and `sign` is the identity or its negative.
__aicore__ inline void AddStacked(const LocalTensor<float>& sum, const Halves& x, const Halves& sign,
                                  uint32_t elements, bool first) {
  Mmad(sum, x, sign, MmadParams(elements / kFractalSide, kFractalSide, kFractalSide, 0, false, first));
}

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

  BasicCube<2, kSumBytes> cube;
  L1Queue<Operands> operands;
  L1Queue<Squares, Operands::kSlots> squares;
  const int32_t packSlots;
  L1Queue<Packs, Operands::kSlots + Squares::kSlots> packs;
  Channel<Kept, HardEvent::FIX_MTE1, HardEvent::MTE1_FIX, 0> kept;

 private:
  __aicore__ static inline L1Matrix Diagonal(uint32_t first, uint32_t size) {
    return L1Matrix::Nz(Identities::Get<bfloat16_t>(), kChunk, kChunk).Rows(first, size).Columns(first, size);
  }
};

}  // namespace chunk
}  // namespace k3
