// How the SiTU operators cut their tensors into tiles, on either chip.
#pragma once

#include "common/rows.h"
#include "common/situ_arguments.h"
#include "common/transfer.h"

namespace k3 {

// This core's even share of the rows from `from` to `to`.
struct RowShare {
  __aicore__ inline RowShare(int64_t from, int64_t to)
      : first(from + (to - from) * GetBlockIdx() / GetBlockNum()),
        end(from + (to - from) * (GetBlockIdx() + 1) / GetBlockNum()) {}

  int64_t first;
  int64_t end;
};

// Some whole rows of the result, or a piece of one wide row. In the UB, zeros fill each row to whole repeats.
struct SituTile {
  int64_t row;
  int64_t column;
  uint32_t rows;
  uint32_t columns;

  __aicore__ inline uint32_t Pitch() const { return DivideUp(columns, kRepeatFloats) * kRepeatFloats; }
  __aicore__ inline uint32_t Count() const { return rows * Pitch(); }
  // The bounds of a vector function's loops: its rows, and the registers in each.
  __aicore__ inline uint16_t Rows() const { return rows; }
  __aicore__ inline uint16_t Vectors() const { return Pitch() / kRepeatFloats; }
};

// Finds the tiles of an input of type `T`, and stores their results of type `Y` through `Out`.
template <typename T, typename Y, typename Out>
class SituTiles {
 public:
  static constexpr uint32_t kElements = Out::kBytes / sizeof(Y);
  static constexpr uint32_t kMaxRows = kElements / kRepeatFloats;
  static constexpr uint32_t kMaxColumns = 12 * kKiB / sizeof(T);
  static constexpr int32_t kNextOutEvent = Out::kSlots;
  static_assert(kMaxColumns <= kElements);

  __aicore__ inline SituTiles(GM_ADDR y, const SituArguments& arguments)
      : arguments_(arguments), y_(Global(y)) {}

  // The largest tile that starts here and ends before row `end`.
  __aicore__ inline SituTile TileAt(int64_t row, int64_t column, int64_t end) const {
    SituTile tile{row, column, 1,
                  static_cast<uint32_t>(Lesser<int64_t>(kMaxColumns, arguments_.width - column))};
    if (arguments_.width <= kMaxColumns) tile.rows = Lesser<int64_t>(kElements / tile.Pitch(), end - row);
    return tile;
  }

  // Of any matrix with the columns of x. Half 0 is the gate, and half 1 is up.
  template <typename U>
  __aicore__ inline GmRows HalfOf(const Bytes& matrix, uint32_t half, const SituTile& tile) const {
    constexpr uint32_t kSize = sizeof(U);
    const int64_t side = arguments_.gateFirst ? half : 1 - half;
    const int64_t first = (2 * tile.row + side) * arguments_.width + tile.column;
    return {matrix[first * kSize], tile.rows, tile.columns * kSize, 2 * arguments_.width * kSize};
  }

  // The place for a tile of y, which Send then stores.
  template <typename U>
  __aicore__ inline LocalTensor<U> Acquire() {
    return outQueue_.template Acquire<U>();
  }

  __aicore__ inline void Send(const SituTile& tile) {
    constexpr uint32_t kSize = sizeof(Y);
    const Bytes first = y_[(tile.row * arguments_.width + tile.column) * kSize];
    outQueue_.Send({first, tile.rows, tile.columns * kSize, arguments_.width * kSize},
                   (tile.Pitch() - tile.columns) * kSize / kBlockBytes);
  }

  __aicore__ inline void StoreZeros(const SituTile& tile) {
    Duplicate(Acquire<float>(), 0.0f, tile.Count() * sizeof(Y) / sizeof(float));
    Send(tile);
  }

 private:
  const SituArguments& arguments_;
  Bytes y_;
  OutQueue<Out> outQueue_;
};

}  // namespace k3
