// The vector core's buffers, and the operands and the workspace as rows: one for each token, or a single one.
#pragma once

#include "common/attn_residual.h"
#include "common/matmul.h"
#include "moe_front_tiling.h"

namespace k3 {
namespace front {

using residual::Factors;
using residual::Values;
using residual::Work;
// For the scalar unit, a token's weights and its experts. Then the slots in which they leave, and its scale.
using Choice = InUb<residual::Scalars::kEnd, Tiling::kMaxTopK * sizeof(float), 2>;
using SmallSlots = InUb<Choice::kEnd, Choice::kBytes, 2>;

struct Queues : residual::Queues {
  OutQueue<SmallSlots, kNextOutEvent> small;
};

struct Addresses {
  residual::Addresses residual;
  GM_ADDR gateWeight;
  GM_ADDR bias;
  GM_ADDR downWeight;
  GM_ADDR downScales;
  GM_ADDR latent;
  GM_ADDR logits;
  GM_ADDR weights;
  GM_ADDR experts;
  GM_ADDR workspace;
};

class Tensors {
 public:
  __aicore__ inline Tensors(const Addresses& at, const Tiling& t) : at_(at), t_(t) {}

  __aicore__ inline GmRows Bias() const { return Dense(Global(at_.bias), t_.router.width * kWord); }
  __aicore__ inline GmRows DownScales() const { return Dense(Global(at_.downScales), t_.down.width * kWord); }

  __aicore__ inline GmRows Hidden() const { return ByToken(at_.residual.out, t_.residual.width * kBf16); }
  __aicore__ inline GmRows Latent() const { return ByToken(at_.latent, t_.down.width * kBf16); }
  __aicore__ inline GmRows Logits() const { return ByToken(at_.logits, t_.router.width * kWord); }
  __aicore__ inline GmRows Weights() const { return ByToken(at_.weights, t_.topK * kWord); }
  __aicore__ inline GmRows Experts() const { return ByToken(at_.experts, t_.topK * kWord); }

  // The workspace holds these four, one after the other. The first three are empty unless the latent is int8.
  __aicore__ inline GmRows Quantized() const { return ByToken(at_.workspace, IfInt8(t_.down.depth)); }
  __aicore__ inline GmRows LatentSums() const { return After(Quantized(), IfInt8(t_.down.width * kWord)); }
  __aicore__ inline GmRows TokenScales() const { return After(LatentSums(), IfInt8(kBlockBytes)); }
  __aicore__ inline GmRows LogitParts() const {
    return After(TokenScales(), t_.router.parts * t_.router.width * kWord);
  }

 private:
  static constexpr uint32_t kBf16 = sizeof(bfloat16_t), kWord = sizeof(float);

  __aicore__ inline uint32_t IfInt8(uint32_t bytes) const { return IsInt8(t_.down) ? bytes : 0; }
  __aicore__ inline GmRows ByToken(GM_ADDR address, uint32_t bytes) const {
    return {Global(address), t_.residual.tokens, bytes, bytes};
  }
  __aicore__ inline GmRows After(const GmRows& rows, uint32_t bytes) const {
    return {rows.data[rows.count * rows.stride], t_.residual.tokens, bytes, bytes};
  }

  const Addresses& at_;
  const Tiling& t_;
};

}  // namespace front
}  // namespace k3
