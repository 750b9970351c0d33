// Cuts the experts' groups of tokens into tiles, and finds a tile's data in the workspace.
#pragma once

#include "common/groups.h"
#include "expert_ffn_tiling.h"

namespace k3 {
namespace expert_ffn {

struct Weights {
  GM_ADDR values;
  GM_ADDR scale;
  GM_ADDR scaleBias;
};

struct Addresses {
  GM_ADDR x;
  GM_ADDR xScale;
  GM_ADDR counts;
  Weights gateUp;
  Weights down;
  GM_ADDR y;
  GM_ADDR workspace;
};

// Up to kTileTokens consecutive tokens of one expert. A step with nothing to do has a tile without tokens.
struct Tile {
  int64_t expert;
  int64_t first;
  uint32_t tokens;
  uint32_t slot;
  Bytes workspace;

  // A token has two rows of int4, and so two rows of int32 sums: those of its high and of its low halves.
  __aicore__ inline GmRows Rows(const ProductTiling& product) const {
    return {workspace[product.rows], 2 * tokens, product.depth / 2, product.depth / 2};
  }
  __aicore__ inline GmRows Sums(const ProductTiling& product) const {
    const uint32_t bytes = product.width * sizeof(int32_t);
    return {workspace[product.sums], 2 * tokens, bytes, bytes};
  }
};

// Every core walks the same tiles in the same order, and so needs no list of them.
class Tiles {
 public:
  // The first tile comes after `delay` empty ones.
  __aicore__ inline Tiles(const Addresses& at, const ExpertFfnTiling& tiling, uint32_t delay = 0)
      : groups_(at.counts, tiling.experts, tiling.situ.rows),
        workspace_(Global(at.workspace)),
        slotBytes_(tiling.slotBytes),
        index_(-static_cast<int64_t>(delay)) {}

  __aicore__ inline Tile Next() {
    if (index_++ < 0) return {0, 0, 0, 0, workspace_};
    const int64_t first = token_;
    token_ = Lesser<int64_t>(first + kTileTokens, groups_.Seek(first));
    const uint32_t slot = (index_ - 1) % kLag;
    return {groups_.Index(), first, static_cast<uint32_t>(token_ - first), slot,
            workspace_[slot * slotBytes_]};
  }

  // Uses them up.
  __aicore__ inline int64_t Count() {
    int64_t count = 0;
    while (Next().tokens > 0) ++count;
    return count;
  }

 private:
  Groups groups_;
  Bytes workspace_;
  int64_t slotBytes_;
  int64_t index_;
  int64_t token_ = 0;
};

}  // namespace expert_ffn
}  // namespace k3
