// SituAndMul: y = SiTU(x), in bfloat16. The vector cores share the rows evenly.
//
// UB, in KiB, on A3: in 3 x 12, out 2 x 12, five tiles of 24. On A5: in 2 x 48, values 48, out 2 x 24.
#include "common/chip.h"
#if K3_VECTOR_REGISTERS
#include "common/situ_registers.h"
#else
#include "common/situ_basic.h"
#endif

namespace k3 {
namespace situ_and_mul {

using Tiles = Situ<bfloat16_t, bfloat16_t>;

__aicore__ inline void Run(GM_ADDR x, GM_ADDR y, const SituArguments& situ) {
  Tiles tiles(x, y, situ);
  const Floats values = Tiles::Values();
  const RowShare share(0, situ.rows);
  SituTile tile{};
  for (int64_t row = share.first; row < share.end; row += tile.rows) {
    for (int64_t column = 0; column < situ.width; column += Tiles::kMaxColumns) {
      tile = tiles.TileAt(row, column, share.end);
      tiles.LoadAndActivate(tile);
      Muls(values, values, situ.gain, tile.Count());
      Barrier();
      Cast(tiles.Acquire<bfloat16_t>(), values, RoundMode::CAST_RINT, tile.Count());
      tiles.Send(tile);
      Barrier();
    }
  }
}

}  // namespace situ_and_mul
}  // namespace k3

extern "C" __global__ __aicore__ void situ_and_mul_k3(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                      GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::SituArguments);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  k3::situ_and_mul::Run(x, y, tiling);
}
