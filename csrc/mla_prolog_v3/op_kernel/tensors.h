// The operands, and where a window's tokens lie in them and in the workspace.
#pragma once

#include "common/matmul.h"
#include "mla_prolog_v3_tiling.h"

namespace k3 {
namespace prolog {

constexpr uint32_t kBf16 = sizeof(bfloat16_t);
constexpr uint32_t kFloat = sizeof(float);

struct Addresses {
  GM_ADDR x;
  GM_ADDR weightDq;
  GM_ADDR weightUq;
  GM_ADDR weightUk;
  GM_ADDR weightDkv;
  GM_ADDR qGamma;
  GM_ADDR kvGamma;
  GM_ADDR kvCache;
  GM_ADDR krCache;
  GM_ADDR slots;
  GM_ADDR sin;
  GM_ADDR cos;
  GM_ADDR xScales;
  GM_ADDR dqScales;
  GM_ADDR uqScales;
  GM_ADDR dkvScales;
  GM_ADDR smoothing;
  GM_ADDR query;
  GM_ADDR queryRope;
  GM_ADDR qLatent;
  GM_ADDR qLatentScales;
  GM_ADDR workspace;
};

// Each function gives one row per token.
class Window {
 public:
  __aicore__ inline Window(const Addresses& at, const ProductsTiling& tiling) : at_(at), t_(tiling) {}

  __aicore__ inline bool Done() const { return first_ >= t_.tokens; }
  __aicore__ inline void Next() { first_ += t_.window; }
  __aicore__ inline int64_t First() const { return first_; }
  __aicore__ inline uint32_t Count() const { return Lesser<int64_t>(t_.window, t_.tokens - first_); }

  __aicore__ inline GmRows Of(GM_ADDR tensor, uint32_t rowBytes) const {
    return {Global(tensor)[first_ * rowBytes], Count(), rowBytes, rowBytes};
  }
  __aicore__ inline GmRows X() const {
    const int64_t stride = int64_t{t_.tokenStride} * t_.downQ.elementBytes;
    return {Global(at_.x)[first_ * stride], Count(), uint32_t{t_.downQ.depth} * t_.downQ.elementBytes,
            stride};
  }
  __aicore__ inline GmRows QLatent() const { return Of(at_.qLatent, t_.up.depth * t_.up.elementBytes); }

  // In the outputs, from one head's absorbed query to the next one's, and the same for the RoPE part.
  __aicore__ inline uint32_t QueryStride() const { return t_.absorb.width + (t_.packsQuery ? RopeDim() : 0); }
  __aicore__ inline uint32_t RopeStride() const { return t_.packsQuery ? QueryStride() : RopeDim(); }
  __aicore__ inline GmRows Query() const { return Of(at_.query, t_.absorb.parts * QueryStride() * kBf16); }
  __aicore__ inline GmRows QueryRope() const {
    return Of(t_.packsQuery ? at_.query + t_.absorb.width * kBf16 : at_.queryRope,
              t_.absorb.parts * RopeStride() * kBf16);
  }

  // The workspace holds these, in this order.
  __aicore__ inline GmRows Queries() const {
    return {Global(at_.workspace), Count(), t_.up.width * kBf16, t_.up.width * kBf16};
  }
  // Without scales to apply, the cube rounds its sums itself.
  __aicore__ inline GmRows QuerySums() const {
    return IsInt8(t_.up) ? SumsAfter(Queries(), t_.up) : Queries();
  }
  __aicore__ inline GmRows QLatentScales() const {
    return {After(QuerySums()), Count(), kBlockBytes, kScaleStride};
  }
  __aicore__ inline GmRows QLatentSums() const { return SumsAfter(QLatentScales(), t_.downQ); }
  // Twice, since the cubes may fill the next window's while the vector cores still cache this one's.
  __aicore__ inline GmRows KeySums() const {
    const GmRows even = SumsAfter(QLatentSums(), t_.downKv);
    return first_ / t_.window % 2 == 0 ? even : SumsAfter(even, t_.downKv);
  }

 private:
  __aicore__ inline uint32_t RopeDim() const { return t_.downKv.width - t_.absorb.width; }
  __aicore__ inline Bytes After(const GmRows& last) const {
    return last.data[DivideUp<uint32_t>(t_.window, kWindowUnit) * kWindowUnit * last.stride];
  }
  __aicore__ inline GmRows SumsAfter(const GmRows& last, const MatmulTiling& product) const {
    const uint32_t rowBytes = product.parts * product.width * kFloat;
    return {After(last), Count(), rowBytes, rowBytes};
  }

  const Addresses& at_;
  const ProductsTiling& t_;
  int64_t first_ = 0;
};

}  // namespace prolog
}  // namespace k3
