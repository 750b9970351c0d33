// The UB of a vector core, which works on one token at a time.
#pragma once

#include "common/situ_activation.h"
#include "common/situ_quantize.h"
#include "expert_ffn_tiling.h"

namespace k3 {
namespace expert_ffn {

constexpr uint32_t kHiddenBytes = kMaxHidden * sizeof(float);
constexpr uint32_t kIntermediateBytes = kMaxIntermediate * sizeof(float);

// An expert's scales, and its scale biases a repeat out of step with them.
template <uint32_t Start, uint32_t Bytes>
struct Factors {
  using Scale = InUb<Start, Bytes>;
  using Bias = InUb<Scale::kEnd + kBankSkew, Bytes>;
  static constexpr uint32_t kEnd = Bias::kEnd;
};

struct Ub {
  // SiTU's five tiles are Low and High.
  using Low = InUb<0, kIntermediateBytes, 3>;
  using High = InUb<kUbBytes - 2 * Low::kBytes - kBankSkew, Low::kBytes, 2>;
  // Two wider ones lie over them, for the other steps.
  using WideLow = InUb<0, kHiddenBytes>;
  using WideHigh = InUb<High::kEnd - 2 * High::kBytes, kHiddenBytes>;

  using In = InUb<Low::kEnd, kHiddenBytes, 2>;
  using Out = InUb<In::kEnd, kMaxHidden * sizeof(bfloat16_t), 2>;
  using GateUp = Factors<Out::kEnd, 2 * kIntermediateBytes>;
  using Down = Factors<GateUp::kEnd, kHiddenBytes>;
  using Addends = InUb<Down::kEnd, kBankSkew, 2>;
  using Masks = InUb<Addends::kEnd, kBlockBytes, 4>;
  // The scales of h, from Activate until Finish: a block for each token of each tile.
  using Scales = InUb<Masks::kEnd, kMaxTokensOfCore * kBlockBytes, kLag>;
};

using Activation = SituActivation<Ub>;
using Quantizer = SituQuantizer<Activation, Ub::Scales::kEnd, kBlockFloats>;
static_assert(Quantizer::kEnd <= Ub::High::kEnd - 2 * Ub::High::kBytes);

}  // namespace expert_ffn
}  // namespace k3
