// Turns the int32 sums of common/matmul.h into bfloat16: y = sums * the token's scale * the column's.
// A vector core takes its own cube's tiles, so it waits for no other cube.
#pragma once

#include "common/flags.h"
#include "common/matmul.h"
#include "common/rows.h"
#include "common/transfer.h"
#if K3_VECTOR_REGISTERS
#include "common/registers.h"
#endif

namespace k3 {

#if K3_VECTOR_REGISTERS
__simd_vf__ inline void ScaleSumsRegisters(__ubuf__ bfloat16_t* y, __ubuf__ int32_t* sums,
                                           __ubuf__ float* scales, uint16_t vectors) {
  MaskReg all = Reg::CreateMask<float>();
  Vector v, scale;
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(v, sums + i * kRepeatFloats, all);
    Reg::LoadAlign(scale, scales + i * kRepeatFloats);
    Reg::Mul(v, v, scale, all);
    StoreRounded(y + i * kRepeatFloats, v, all);
  }
}
#endif

struct DequantizeOperands {
  GmRows sums;
  GmRows tokenScales;  // a block for each token, with its scale in every place
  GM_ADDR columnScales;
  GmRows y;
};

// `Values`, `Scales` and `ColumnScales` are regions of the UB.
template <typename InSlots, typename OutSlots, typename Values, typename Scales, typename ColumnScales>
class TileDequantizer {
 public:
  __aicore__ inline TileDequantizer(InQueue<InSlots>& in, OutQueue<OutSlots>& out) : in_(in), out_(out) {}

  // The cube sets `ready` after its last tile. It is awaited as late as can be.
  __aicore__ inline void Run(const MatmulTiling& tiling, const DequantizeOperands& at, uint16_t ready) {
    const uint32_t cores = GetTaskRatio();
    bool isReady = false;
    for (MatmulTile tile(tiling, at.sums.count, GetBlockIdx() / cores); !tile.Done(); tile.Next()) {
      in_.Load(ColumnScales::Get(),
               Dense(Global(at.columnScales)[tile.column * kFloat], tile.columns * kFloat), kFloat);
      Barrier();
      const uint32_t share = DivideUp(tile.rows, cores);
      Patch patch{tile.row + static_cast<uint32_t>(GetSubBlockIdx()) * share, 0, tile.column, tile.columns};
      const uint32_t end = Lesser(patch.row + share, tile.row + tile.rows);
      for (; patch.row < end; patch.row += patch.rows) {
        patch.rows = Lesser(InSlots::kBytes / kFloat / patch.columns, end - patch.row);
        MultiplyScales(at.tokenScales.Slice(patch.row, patch.rows), patch.columns);
        if (!isReady) Await(ready);
        isReady = true;
        Scale(patch.Of(at.y, sizeof(bfloat16_t)), patch.Of(at.sums, kFloat));
      }
    }
    if (!isReady) Await(ready);
  }

 private:
  static constexpr uint32_t kFloat = sizeof(float);
  static_assert(ColumnScales::kBytes >= MatmulTiling::kMaxTileColumns * kFloat);
  static_assert(Values::kBytes >= InSlots::kBytes && Scales::kBytes >= InSlots::kBytes);
  static_assert(2 * OutSlots::kBytes >= InSlots::kBytes);

  // The part of a tile that the UB takes at a time.
  struct Patch {
    uint32_t row, rows;
    uint32_t column, columns;

    __aicore__ inline GmRows Of(const GmRows& all, uint32_t elementBytes) const {
      return {all.data[row * all.stride + column * elementBytes], rows, columns * elementBytes, all.stride};
    }
  };

  // Scales[row, column] = the token's scale times the column's.
  __aicore__ inline void MultiplyScales(const GmRows& tokenScales, uint32_t columns) {
    in_.Request(tokenScales);
    const Floats scales = in_.template Receive<float>();
    const BinaryRepeatParams strides(1, 1, 0, columns / kBlockFloats, 0, 1);
    for (uint32_t c = 0; c < columns; c += kRepeatFloats) {
      Mul(Scales::Get()[c], ColumnScales::Get()[c], scales, Lesser(kRepeatFloats, columns - c),
          tokenScales.count, strides);
    }
    in_.Release();
  }

  __aicore__ inline void Scale(const GmRows& y, const GmRows& sums) {
    const uint32_t count = sums.count * sums.bytes / kFloat;
    in_.Request(sums);
#if K3_VECTOR_REGISTERS
    if (count % kRepeatFloats == 0) {
      const uint16_t vectors = count / kRepeatFloats;
      Barrier();
      asc_vf_call<ScaleSumsRegisters>(Address(out_.template Acquire<bfloat16_t>()),
                                      Address(in_.template Receive<int32_t>()), Address(Scales::Get()),
                                      vectors);
      in_.Release();
      return out_.Send(y);
    }
#endif
    const Floats values = Values::Get();
    Cast(values, in_.template Receive<int32_t>(), RoundMode::CAST_RINT, count);
    in_.Release();
    Barrier();
    Mul(values, values, Scales::Get(), count);
    Barrier();
    out_.Store(y, values, sizeof(bfloat16_t));
    Barrier();
  }

  InQueue<InSlots>& in_;
  OutQueue<OutSlots>& out_;
};

}  // namespace k3
