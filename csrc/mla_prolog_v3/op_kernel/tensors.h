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
  __aicore__ inline Window(const Addresses& at, const MlaPrologV3Tiling& tiling) : at_(at), t_(tiling) {}

  __aicore__ inline bool Done() const { return first_ >= t_.tokens; }
  __aicore__ inline void Next() { first_ += t_.window; }
  __aicore__ inline int64_t First() const { return first_; }
  __aicore__ inline uint32_t Count() const { return Lesser<int64_t>(t_.window, t_.tokens - first_); }

  __aicore__ inline GmRows Of(GM_ADDR tensor, uint32_t rowBytes) const {
    return {Global(tensor)[first_ * rowBytes], Count(), rowBytes, rowBytes};
  }
  __aicore__ inline GmRows X() const {
    const int64_t stride = t_.tokenStride * t_.down.elementBytes;
    return {Global(at_.x)[first_ * stride], Count(), uint32_t{t_.down.depth} * t_.down.elementBytes, stride};
  }
  __aicore__ inline GmRows QLatent() const { return Of(at_.qLatent, t_.qRank * t_.up.elementBytes); }

  __aicore__ inline GmRows Queries() const { return Scratch(0, t_.up.width * kBf16); }
  // Without scales to apply, the cube rounds its sums itself.
  __aicore__ inline GmRows QuerySums() const {
    return IsInt8(t_.up) ? Scratch(t_.querySumsOffset, t_.up.width * kFloat) : Queries();
  }
  // The cubes may fill the next window's while the vector cores still cache this one's.
  __aicore__ inline GmRows LatentSums() const {
    const uint32_t rowBytes = t_.down.parts * t_.down.width * kFloat;
    return Scratch(t_.latentSumsOffset + first_ / t_.window % 2 * t_.window * rowBytes, rowBytes);
  }

 private:
  __aicore__ inline GmRows Scratch(int64_t offset, uint32_t rowBytes) const {
    return {Global(at_.workspace)[offset], Count(), rowBytes, rowBytes};
  }

  const Addresses& at_;
  const MlaPrologV3Tiling& t_;
  int64_t first_ = 0;
};

}  // namespace prolog
}  // namespace k3
