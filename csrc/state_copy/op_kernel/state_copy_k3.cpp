// StateCopy: in every layer, with `slots` a request's row of the block table and n its accepted drafts,
//
//   state[slots[target]] = state[slots[source + n]]
//   conv[slots[target], : rows - n] = conv[slots[source], n :]
//
// With a block size, the target and n are those of the last block end that a step has reached.
//
// Only the transfer engines work. Every core looks at all requests, and in most steps finds none that moves.
// A move is cut into tiles, layer after layer, and each core takes a run of them. A tile of a conv state is a
// strip through all its rows, so that they can move up within one slot.
//
// UB, in KiB: 4 tiles of 32, and a block for a count.
#include "common/transfer.h"
#include "state_copy_tiling.h"

namespace k3 {
namespace state_copy {

using Tiles = InUb<0, kStateCopyTileBytes, 4>;
using Count = InUb<Tiles::kEnd, kBlockBytes>;

struct Addresses {
  GM_ADDR conv;
  GM_ADDR state;
  GM_ADDR tables;
  GM_ADDR offsets;
  GM_ADDR requests;
  GM_ADDR sources;
  GM_ADDR targets;
  GM_ADDR drafts;
  GM_ADDR counts;
};

struct Move {
  int64_t request;
  int64_t source;
  int64_t target;
  int64_t drafts;
};

class Kernel {
 public:
  __aicore__ inline Kernel(const Addresses& at, const StateCopyTiling& tiling)
      : at_(at),
        t_(tiling),
        stateTiles_(DivideUp<int64_t>(tiling.stateBytes, Tiles::kBytes)),
        layerTiles_(stateTiles_ + DivideUp(tiling.convRowBytes, tiling.stripBytes)) {}

  __aicore__ inline void Run() {
    const int64_t tiles = t_.layers * layerTiles_;
    const int64_t first = tiles * GetBlockIdx() / GetBlockNum(),
                  end = tiles * (GetBlockIdx() + 1) / GetBlockNum();
    for (int64_t i = 0; i < t_.requests; ++i) {
      Move move;
      if (!ReadMove(move, i)) continue;
      if (t_.blockSize > 0 && move.source == move.target && GetBlockIdx() == 0) ResetCount(move.request);
      if (!Moves(move)) continue;
      for (int64_t layer = first / layerTiles_; layer * layerTiles_ < end; ++layer) {
        const int64_t before = layer * layerTiles_;
        CopyTiles(move, layer, Greater<int64_t>(first - before, 0), Lesser(end - before, layerTiles_));
      }
    }
  }

 private:
  __aicore__ static inline bool Below(int64_t value, int64_t end) { return value >= 0 && value < end; }
  __aicore__ inline bool Holds(int64_t slot) const { return Below(slot, t_.slots) && slot != t_.nullSlot; }

  // False if there is no such request, or no state to take along.
  __aicore__ inline bool ReadMove(Move& move, int64_t i) const {
    move.request = t_.requestsAreInt64 ? Global<int64_t>(at_.requests).GetValue(i)
                                       : Global<int32_t>(at_.requests).GetValue(i);
    if (!Below(move.request, t_.tableRows)) return false;
    move.source = Global<int32_t>(at_.sources).GetValue(move.request);
    move.target = Global<int32_t>(at_.targets).GetValue(move.request);
    move.drafts = Global<int32_t>(at_.drafts).GetValue(move.request);
    if (t_.blockSize > 0) {
      const int64_t computed = move.target, accepted = move.drafts;
      move.target = computed / t_.blockSize - 1;
      move.drafts = accepted - 1 - computed % t_.blockSize;
    }
    return move.target >= 0 && move.drafts >= 0;
  }

  // False if the request stays where it is, or has a value out of range.
  __aicore__ inline bool Moves(const Move& move) const {
    return (move.source != move.target || (t_.inPlace && move.drafts > 0)) && move.drafts < t_.convRows &&
           Below(move.source, t_.columns - move.drafts) && move.target < t_.columns;
  }

  // A state that moves within its own column is then the first one there.
  __aicore__ inline void ResetCount(int64_t request) {
    Duplicate(countQueue_.Acquire<int32_t>(), int32_t{1}, kBlockFloats);
    countQueue_.Send(Dense(Global(at_.counts)[request * sizeof(int32_t)], sizeof(int32_t)));
  }

  __aicore__ inline int64_t Slot(int64_t table, int64_t request, int64_t column) const {
    const int64_t byte = table + request * t_.table.outerStride + column * t_.table.innerStride;
    return Global<int32_t>(at_.tables).GetValue(byte / sizeof(int32_t));
  }

  __aicore__ inline void CopyTiles(const Move& move, int64_t layer, int64_t first, int64_t end) {
    const GlobalTensor<int64_t> offsets = Global<int64_t>(at_.offsets)[3 * layer];
    const int64_t conv = offsets.GetValue(0), state = offsets.GetValue(1), table = offsets.GetValue(2);
    if (!Below(conv, t_.conv.lastOffset + 1) || !Below(state, t_.state.lastOffset + 1) ||
        !Below(table, t_.table.lastOffset + 1)) {
      return;
    }
    const int64_t home = Slot(table, move.request, move.source);
    const int64_t accepted = Slot(table, move.request, move.source + move.drafts);
    const int64_t target = Slot(table, move.request, move.target);
    if (!Holds(home) || !Holds(accepted) || !Holds(target)) return;

    for (int64_t tile = first; tile < end; ++tile) {
      if (tile >= stateTiles_) {
        const uint32_t rows = t_.convRows - move.drafts;
        Copy(ConvStrip(conv, target, 0, rows, tile - stateTiles_),
             ConvStrip(conv, home, move.drafts, rows, tile - stateTiles_));
      } else if (accepted != target) {
        Copy(StateTile(state, target, tile), StateTile(state, accepted, tile));
      }
    }
  }

  __aicore__ inline GmRows StateTile(int64_t pool, int64_t slot, int64_t tile) const {
    const int64_t byte = tile * Tiles::kBytes;
    return Dense(Global(at_.state)[pool + slot * t_.state.outerStride + byte],
                 Lesser<int64_t>(Tiles::kBytes, t_.stateBytes - byte));
  }

  __aicore__ inline GmRows ConvStrip(int64_t pool, int64_t slot, int64_t firstRow, uint32_t rows,
                                     int64_t strip) const {
    const int64_t byte = strip * t_.stripBytes, rowStride = t_.conv.innerStride;
    const uint32_t bytes = Lesser(t_.stripBytes, t_.convRowBytes - byte);
    return {Global(at_.conv)[pool + slot * t_.conv.outerStride + firstRow * rowStride + byte], rows, bytes,
            rowStride};
  }

  __aicore__ inline void Copy(const GmRows& target, const GmRows& source) {
    const LocalTensor<uint8_t> tile = channel_.Acquire<uint8_t>();
    CopyIn(tile, source);
    channel_.HandOver();
    CopyOut(target, tile);
    channel_.Recycle();
  }

  const Addresses& at_;
  const StateCopyTiling& t_;
  const int64_t stateTiles_, layerTiles_;
  Channel<Tiles, HardEvent::MTE2_MTE3, HardEvent::MTE3_MTE2, 0> channel_;
  OutQueue<Count> countQueue_;
};

}  // namespace state_copy
}  // namespace k3

extern "C" __global__ __aicore__ void state_copy_k3(GM_ADDR conv, GM_ADDR state, GM_ADDR tables,
                                                    GM_ADDR offsets, GM_ADDR requests, GM_ADDR sources,
                                                    GM_ADDR targets, GM_ADDR drafts, GM_ADDR counts,
                                                    GM_ADDR convOut, GM_ADDR stateOut, GM_ADDR countsOut,
                                                    GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::StateCopyTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::state_copy::Addresses at{convOut, stateOut, tables, offsets,  requests,
                                     sources, targets,  drafts, countsOut};
  k3::state_copy::Kernel kernel(at, tiling);
  kernel.Run();
}
