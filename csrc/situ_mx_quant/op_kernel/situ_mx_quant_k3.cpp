// SituMxQuant, for A5: v = SiTU(x) as MXFP8. Each block of 32 values shares the scale
// 2^(floor(log2 max |v|) - emax), where 2^emax is the type's largest power of two. y = v / scale, saturated.
//
// The vector cores share the rows evenly. One vector function activates a tile, and another rounds it. The
// scale's byte is the maximum's exponent field less emax.
//
// UB, in KiB: in 2 x 48, values 48, out 2 x 12, peaks 6, scales out 2 x 0.4.
#include "common/quantize_registers.h"
#include "common/situ_registers.h"
#include "situ_mx_quant_tiling.h"

namespace k3 {
namespace situ_mx {

using Tiles = Situ<bfloat16_t>;
using BlockPeaks = InUb<Tiles::kFreeStart, Tiles::kElements / kBlockFloats * sizeof(float)>;
using ScalesOut = InUb<BlockPeaks::kEnd, Tiles::kElements / kMxBlock, 2>;
static_assert(kMxBlock == kVectorsPerMxScales && Tiles::kElements % (kMxBlock * kRepeatFloats) == 0);

class Kernel {
 public:
  __aicore__ inline Kernel(GM_ADDR x, GM_ADDR y, GM_ADDR scales, const SituMxQuantTiling& tiling)
      : tiling_(tiling), tiles_(x, y, tiling.situ), scales_(Global(scales)) {
    // RoundToMx reads whole groups.
    Duplicate(BlockPeaks::Get(), 0.0f, Tiles::kElements / kBlockFloats);
    Barrier();
  }

  __aicore__ inline void Run() {
    const RowShare share(0, tiling_.situ.rows);
    SituTile tile{};
    for (int64_t row = share.first; row < share.end; row += tile.rows) {
      for (int64_t column = 0; column < tiling_.situ.width; column += Tiles::kMaxColumns) {
        tile = tiles_.TileAt(row, column, share.end);
        tiles_.Activate<Peaks::kOfBlocks>(BlockPeaks::Get(), tiles_.Load(tile), tile);
        if (tiling_.isE5M2) {
          Round<fp8_e5m2_t>(tile, 15);
        } else {
          Round<fp8_e4m3fn_t>(tile, 8);
        }
      }
    }
  }

 private:
  template <typename Y>
  __aicore__ inline void Round(const SituTile& tile, int32_t emax) {
    const uint16_t vectors = tile.Rows() * tile.Vectors(),
                   groups = DivideUp<uint32_t>(vectors, kVectorsPerMxScales);
    const Raw y = tiles_.Acquire<uint8_t>(), scales = scalesOut_.Acquire<uint8_t>();
    asc_vf_call<RoundToMx<Y>>(Address(y), Address(scales), Address(Tiles::Values()),
                              Address(BlockPeaks::Get()), groups, vectors, tiling_.situ.gain, emax);
    tiles_.Send(tile);
    const int64_t perRow = 2 * DivideUp<int64_t>(tiling_.situ.width, 2 * kMxBlock);
    scalesOut_.Send(Dense(scales_[tile.row * perRow + tile.column / kMxBlock], tile.Count() / kMxBlock));
  }

  const SituMxQuantTiling& tiling_;
  Tiles tiles_;
  Bytes scales_;
  OutQueue<ScalesOut, Tiles::kNextOutEvent> scalesOut_;
};

}  // namespace situ_mx
}  // namespace k3

extern "C" __global__ __aicore__ void situ_mx_quant_k3(GM_ADDR x, GM_ADDR y, GM_ADDR scales,
                                                       GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::SituMxQuantTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::SaturationScope saturation;
  k3::situ_mx::Kernel kernel(x, y, scales, tiling);
  kernel.Run();
}
