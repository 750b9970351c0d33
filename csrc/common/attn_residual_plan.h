// The buffers and queues of a vector core that computes the attention residual, one token at a time.
//
// UB, in KiB: in 4 x 14, out 2 x 14, three float32 rows of 28, and 12 for sums.
#pragma once

#include "common/attn_residual_arguments.h"
#include "common/token_row.h"
#include "common/transfer.h"

namespace k3 {
namespace residual {

constexpr uint32_t kNarrowRow = ResidualArguments::kMaxWidth * sizeof(bfloat16_t), kWideRow = 2 * kNarrowRow;
// A3 sums a row in levels, each an eighth of the last.
constexpr uint32_t kLevel1 = 1024, kLevel2 = kLevel1 / kBlockFloats, kLevel3 = kLevel2 / kBlockFloats;
static_assert(ResidualArguments::kMaxWidth <= kLevel1 * kBlockFloats);

// Against A3's bank conflicts, Values lies in another third of the UB than Factors and Work, and one repeat
// out of step with them.
using Values = InUb<0, kWideRow>;
using TotalSlot = InUb<Values::kEnd, kNarrowRow>;
using OutSlot = InUb<TotalSlot::kEnd, kNarrowRow>;
using Level1 = InUb<OutSlot::kEnd, 2 * kLevel1 * sizeof(float)>;
using InSlots = InUb<Level1::kEnd, kNarrowRow, 4>;
using Factors = InUb<InSlots::kEnd + kBankSkew, kWideRow>;
using Work = InUb<Factors::kEnd, kWideRow + kRowScratch * sizeof(float)>;
using Level2 = InUb<Work::kEnd, 2 * kLevel2 * sizeof(float)>;
using Level3 = InUb<Level2::kEnd, 2 * kLevel3 * sizeof(float)>;
// What the scalar unit reads and writes. The UB after it is the kernel's own.
using Scalars = InUb<Level3::kEnd, 2 * ResidualArguments::kMaxEntries * sizeof(float)>;

using Narrow = LocalTensor<bfloat16_t>;

struct Queues {
  static constexpr int32_t kNextOutEvent = 2;

  InQueue<InSlots> in;
  OutQueue<TotalSlot> total;
  OutQueue<OutSlot, 1> out;
};

__aicore__ inline void ScalarAwaitsVector() {
  SetFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(0);
}

__aicore__ inline void VectorAwaitsScalar() {
  SetFlag<HardEvent::S_V>(0);
  WaitFlag<HardEvent::S_V>(0);
}

// As sqrt(m) / m, so that squares that overflow give NaN and not a row of zeros.
__aicore__ inline float InverseRms(float squares, uint32_t width, float epsilon) {
  const float mean = squares / static_cast<int32_t>(width) + epsilon;
  return sqrt(mean) / mean;
}

}  // namespace residual
}  // namespace k3
