// The sublayer's tensors in global memory, most of which lie in the workspace.
#pragma once

#include "common/global.h"
#include "kda_sublayer_tiling.h"

namespace k3 {
namespace sublayer {

constexpr uint32_t kBf16 = sizeof(bfloat16_t);
constexpr uint32_t kSum = sizeof(float);

struct Weights {
  GM_ADDR qkv;
  GM_ADDR qkvScales;
  GM_ADDR g;
  GM_ADDR fA;
  GM_ADDR fB;
  GM_ADDR b;
  GM_ADDR o;
};

// Each view has a row for each token.
class Tensors {
 public:
  __aicore__ inline Tensors(const Products& t, GM_ADDR x, GM_ADDR y, GM_ADDR workspace)
      : t_(t), x_(x), y_(y), workspace_(workspace) {}

  __aicore__ inline bool IsInt8() const { return t_.qkv.elementBytes == 1; }
  __aicore__ inline uint32_t Hidden() const { return t_.out.width; }
  __aicore__ inline uint32_t Channels() const { return t_.out.depth; }
  __aicore__ inline uint32_t GroupChannels() const { return t_.qkv.width; }
  __aicore__ inline const MatmulTiling& TilingOf(uint32_t projection) const {
    return projection == kOutputGate ? t_.outputGate : t_.qkv;
  }

  __aicore__ inline GmRows X() const { return Rows(x_, Hidden() * kBf16); }
  __aicore__ inline GmRows Y() const { return Rows(y_, Hidden() * kBf16); }
  __aicore__ inline GmRows QuantizedX() const { return Rows(workspace_, Hidden()); }
  __aicore__ inline GmRows TokenScales() const { return Scratch(t_.workspace.tokenScales, kBlockBytes); }
  __aicore__ inline GmRows LowRankSums() const {
    return Scratch(t_.workspace.lowRankSums, SumBytes(t_.lowRank));
  }
  __aicore__ inline GmRows LowRank() const { return Scratch(t_.workspace.lowRank, t_.lowRankStride * kBf16); }
  __aicore__ inline GmRows Attended() const { return Scratch(t_.workspace.attended, Channels() * kBf16); }

  __aicore__ inline GmRows Sums(uint32_t group, uint32_t projection) const {
    const uint32_t before = (3 * group + projection) * SumBytes(t_.qkv) + group * SumBytes(t_.outputGate);
    return Scratch(t_.workspace.sums + before * t_.tokens, SumBytes(TilingOf(projection)));
  }

  __aicore__ inline GmRows Projected(uint32_t projection) const {
    const uint32_t bytes = Channels() * kBf16;
    return {Global(workspace_ + t_.workspace.projected + projection * bytes), t_.tokens, bytes,
            kProjections * bytes};
  }

  __aicore__ inline GM_ADDR DecodeWorkspace() const { return workspace_ + t_.workspace.decode; }

 private:
  __aicore__ static inline uint32_t SumBytes(const MatmulTiling& tiling) {
    return tiling.parts * tiling.width * kSum;
  }
  __aicore__ inline GmRows Rows(GM_ADDR address, uint32_t bytes) const {
    return {Global(address), t_.tokens, bytes, bytes};
  }
  __aicore__ inline GmRows Scratch(uint32_t offset, uint32_t bytes) const {
    return Rows(workspace_ + offset, bytes);
  }

  const Products& t_;
  GM_ADDR x_;
  GM_ADDR y_;
  GM_ADDR workspace_;
};

// Some columns of all rows.
__aicore__ inline GmRows Columns(const GmRows& rows, uint32_t firstByte, uint32_t bytes) {
  return {rows.data[firstByte], rows.count, bytes, rows.stride};
}

}  // namespace sublayer
}  // namespace k3
