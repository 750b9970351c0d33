// DequantSituQuant: v = SiTU(x * weightScale[group] * activationScale[row] + bias[group]), or SiTU(x) for
// bfloat16. Then scale = max |v| / 127 over each row, and y = round(v / scale).
//
// The vector cores share the rows that lie in groups evenly, and then the rest, which they clear unread. A
// row wider than a tile is activated twice: for its maximum, and again to be rounded.
//
// The chips differ in a tile's arithmetic and in the plan of the UB, which are in their Steps:
//   Activate    loads a tile, and leaves v
//   FindMaxima  of |v| in each row, over its tiles so far; a NaN wins
//   FindScales  from those
//   Round       stores a tile of y
#include "common/groups.h"
#if K3_VECTOR_REGISTERS
#include "register_steps.h"
#else
#include "basic_steps.h"
#endif

namespace k3 {
namespace dequant_situ {

template <typename T>
class Kernel {
  static constexpr bool kDequantizes = sizeof(T) == sizeof(int32_t);
  using Tiles = typename Steps<T>::Tiles;
  static constexpr uint32_t kColumns = Tiles::kMaxColumns;

 public:
  __aicore__ inline Kernel(const Addresses& at, const DequantSituQuantTiling& tiling)
      : at_(at),
        tiling_(tiling),
        tiles_(at.x, at.y, tiling.situ),
        steps_(at, tiling, tiles_),
        groups_(at.counts, tiling.hasCounts ? tiling.groups : 0, tiling.situ.rows) {}

  __aicore__ inline void Run() {
    const int64_t rows = tiling_.situ.rows, grouped = Groups(groups_).Seek(rows - 1);
    const RowShare live(0, grouped), rest(grouped, rows);
    for (int64_t row = live.first; row < live.end;) {
      row += Quantize(row, kDequantizes ? Lesser(groups_.Seek(row), live.end) : live.end);
    }
    for (int64_t row = rest.first; row < rest.end;) row += Clear(row, rest.end);
  }

 private:
  // These two take as many rows as a tile holds, and return how many that is.
  __aicore__ inline uint32_t Quantize(int64_t row, int64_t end) {
    SituTile tile{};
    for (int64_t column = 0; column < tiling_.situ.width; column += kColumns) {
      tile = tiles_.TileAt(row, column, end);
      steps_.Activate(tile, groups_.Index());
      steps_.FindMaxima(tile);
    }
    steps_.FindScales(scalesOut_.template Acquire<float>(), tile);
    scalesOut_.Send(PerRow(at_.scale, tile));
    steps_.Round(tile);
    while (tile.column > 0) {
      tile = tiles_.TileAt(row, tile.column - kColumns, end);
      steps_.Activate(tile, groups_.Index());
      steps_.Round(tile);
    }
    return tile.rows;
  }

  __aicore__ inline uint32_t Clear(int64_t row, int64_t end) {
    SituTile tile{};
    for (int64_t column = 0; column < tiling_.situ.width; column += kColumns) {
      tile = tiles_.TileAt(row, column, end);
      tiles_.StoreZeros(tile);
    }
    Duplicate(scalesOut_.template Acquire<float>(), 1.0f, tile.rows);
    scalesOut_.Send(PerRow(at_.scale, tile));
    return tile.rows;
  }

  const Addresses& at_;
  const DequantSituQuantTiling& tiling_;
  Tiles tiles_;
  Steps<T> steps_;
  Groups groups_;
  OutQueue<typename Steps<T>::ScalesOut, Tiles::kNextOutEvent> scalesOut_;
};

}  // namespace dequant_situ
}  // namespace k3

extern "C" __global__ __aicore__ void dequant_situ_quant_k3(GM_ADDR x, GM_ADDR weightScale,
                                                            GM_ADDR activationScale, GM_ADDR bias,
                                                            GM_ADDR counts, GM_ADDR y, GM_ADDR scale,
                                                            GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::DequantSituQuantTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::dequant_situ::Addresses at{x, weightScale, activationScale, bias, counts, y, scale};
  if (tiling.hasScales) {
    k3::dequant_situ::Kernel<int32_t>(at, tiling).Run();
  } else {
    k3::dequant_situ::Kernel<bfloat16_t>(at, tiling).Run();
  }
}
