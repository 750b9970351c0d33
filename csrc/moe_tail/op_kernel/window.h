// The operands, and where a window's tokens lie in them and in the workspace.
#pragma once

#include "common/matmul.h"
#include "moe_tail_tiling.h"

namespace k3 {
namespace tail {

constexpr uint32_t kBf16 = sizeof(bfloat16_t);
constexpr uint32_t kFloat = sizeof(float);

struct Addresses {
  GM_ADDR x;
  GM_ADDR normWeight;
  GM_ADDR weight;
  GM_ADDR weightScale;
  GM_ADDR y;
  GM_ADDR workspace;
};

// Each function gives one row per token.
class Window {
 public:
  __aicore__ inline Window(const Addresses& at, const Sizes& sizes) : at_(at), t_(sizes) {}

  __aicore__ inline bool Done() const { return first_ >= t_.tokens; }
  __aicore__ inline bool IsLast() const { return first_ + t_.window >= t_.tokens; }
  __aicore__ inline void Next() { first_ += t_.window; }
  __aicore__ inline uint32_t Count() const { return Lesser<int64_t>(t_.window, t_.tokens - first_); }

  __aicore__ inline GmRows X() const { return Of(at_.x, t_.up.depth * kBf16); }
  __aicore__ inline GmRows Y() const { return Of(at_.y, t_.up.width * kBf16); }

  // The workspace holds two windows of latents and scales, since some cores still read the last one's.
  __aicore__ inline GmRows Latents() const {
    const uint32_t bytes = uint32_t{t_.up.depth} * t_.up.elementBytes;
    return {Global(at_.workspace)[first_ / t_.window % 2 * t_.window * Stride()], Count(), bytes, Stride()};
  }
  __aicore__ inline GmRows Scales() const {
    return {Latents().data[Latents().bytes], Count(), kBlockBytes, Stride()};
  }
  // Then come the int32 sums. Without scales to apply, the cube rounds its sums itself.
  __aicore__ inline GmRows Sums() const {
    const uint32_t bytes = t_.up.width * kFloat;
    return IsInt8(t_.up) ? GmRows{Global(at_.workspace)[2 * t_.window * Stride()], Count(), bytes, bytes}
                         : Y();
  }

 private:
  __aicore__ inline uint32_t Stride() const { return t_.up.depth * t_.up.elementBytes + kScaleBytes; }
  __aicore__ inline GmRows Of(GM_ADDR tensor, uint32_t rowBytes) const {
    return {Global(tensor)[first_ * rowBytes], Count(), rowBytes, rowBytes};
  }

  const Addresses& at_;
  const Sizes& t_;
  int64_t first_ = 0;
};

}  // namespace tail
}  // namespace k3
