// The vector core's buffers and queues. It works on one token at a time.
#pragma once

#include "common/token_row.h"
#include "common/transfer.h"
#include "moe_front_tiling.h"

namespace k3 {
namespace front {

constexpr uint32_t kNarrowRow = kMaxHidden * sizeof(bfloat16_t), kWideRow = kMaxHidden * sizeof(float);
// A sum over a row adds up eight values at each level.
constexpr uint32_t kLevel1 = 1024, kLevel2 = kLevel1 / kBlockFloats, kLevel3 = kLevel2 / kBlockFloats;
static_assert(kMaxHidden <= kLevel1 * kBlockFloats);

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
// What the scalar unit reads and writes.
using Scalars = InUb<Level3::kEnd, kMaxTopK * sizeof(float), 3>;
using SmallSlots = InUb<Scalars::kEnd, kMaxTopK * sizeof(float), 2>;
static_assert(2 * kMaxEntries <= kMaxTopK);

struct Queues {
  InQueue<InSlots> in;
  OutQueue<TotalSlot> total;
  OutQueue<OutSlot, 1> out;
  OutQueue<SmallSlots, 2> small;
};

__aicore__ inline void ScalarAwaitsVector() {
  SetFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(0);
}

__aicore__ inline void VectorAwaitsScalar() {
  SetFlag<HardEvent::S_V>(0);
  WaitFlag<HardEvent::S_V>(0);
}

}  // namespace front
}  // namespace k3
