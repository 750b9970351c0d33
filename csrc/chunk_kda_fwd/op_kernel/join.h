// Cube stage 2: the rest of W, from its four blocks on the diagonal. It replaces Akk in place.
//
// Two solved neighbours make one of twice the size, with W21 = (W22 Akk21) W11. So there are four products of
// 32 x 32. The first two hold both pairs of blocks on their diagonals, and their lower corners are not used.
//
// Each result goes to L1 in two parts, and the low part needs the high one back. So the cube waits eight
// times for itself, and the caller fills the time between two phases with other work:
//
//   even phase   last sum -= its high part, and is kept as the low part;   sum = left high * right
//   odd phase    sum += left low * right high, and is kept as the high part
#pragma once

#include "cube_memory.h"

namespace k3 {
namespace chunk {

class Join {
 public:
  static constexpr uint32_t kProducts = 4, kPhases = 2 * kProducts + 1;

  __aicore__ inline Join(CubePorts& ports, uint32_t items) : ports_(ports), items_(items) {}

  // The last phase leaves kResultKept set.
  __aicore__ inline void Run(uint32_t phase) {
    const uint32_t product = phase / 2;
    if (phase == 0) Begin();
    if (phase > 1) WaitFlag<HardEvent::FIX_MTE1>(kResultKept);
    if (phase % 2 == 1) return AddLow(product);
    if (product > 0) Split(product - 1);
    product < kProducts ? AddHigh(product) : sum_.Finish();
  }

 private:
  static constexpr uint32_t kSide = 2 * kBlock, kSize = kSide * kSide;
  // Each slot holds one part of both items.
  using Lefts = InL0A<kL0ABytes / 2, 2 * kSize * sizeof(bfloat16_t), 2>;
  using Rights = InL0B<kL0BBytes / 2, 2 * Lefts::kBytes, 2>;
  using MinusIdentity = InL0B<Rights::kEnd, kSize * sizeof(bfloat16_t)>;

  // Two rows and two columns of blocks. `below` and `beside` choose the later neighbour's rows and columns.
  __aicore__ inline L1Matrix OfW(uint32_t product, bool below, bool beside) const {
    const uint32_t span = 1 + product / 2;
    return Square(kW, 0, items_).Four(below * span, beside * span, 2 / span);
  }
  __aicore__ inline L1Matrix Middle() const {
    return L1Matrix::Nz(Kept::Get<bfloat16_t>(), kSide, kSide, 2 * items_, kSize);
  }
  __aicore__ inline L1Matrix Left(uint32_t product) const {
    return product % 2 ? Middle() : OfW(product, true, true);
  }
  __aicore__ inline L1Matrix Right(uint32_t product) const { return OfW(product, product % 2 == 0, false); }
  __aicore__ inline L1Matrix Result(uint32_t product) const {
    return product % 2 ? OfW(product, true, false) : Middle();
  }
  __aicore__ inline LocalTensor<float> SumOf(uint32_t product, uint32_t item) const {
    return sum_.data[(product % 2 * 2 + item) * kSize];
  }

  __aicore__ inline void Begin() {
    LoadRight(MinusIdentity::Get<bfloat16_t>(), ports_.MinusIdentity(kSide));
    ports_.squares.Receive<bfloat16_t>();
    LoadRight(Rights::Get<bfloat16_t>(), Right(0));
    sum_.Begin();
  }

  __aicore__ inline void AddHigh(uint32_t product) {
    // Split has just loaded the middle product.
    if (product % 2 == 0) Load(0, Part(Left(product), 0));
    const Halves left = Lefts::Get<bfloat16_t>(), right = Rights::Get<bfloat16_t>(product % 2);
    Add(product, left, right, 2 * kSize, true);
    PipeBarrier<PIPE_M>();
    Add(product, left, right[kSize], 2 * kSize, false);
  }

  __aicore__ inline void AddLow(uint32_t product) {
    const Halves left = Load(1, Part(Left(product), 1));
    PipeBarrier<PIPE_M>();
    Add(product, left, Rights::Get<bfloat16_t>(product % 2), 2 * kSize, false);
    Keep(product, 0);
    if (product + 1 < kProducts) LoadRight(Rights::Get<bfloat16_t>((product + 1) % 2), Right(product + 1));
  }

  __aicore__ inline void Split(uint32_t product) {
    Add(product, Load(product % 2, Part(Result(product), 0)), MinusIdentity::Get<bfloat16_t>(), 0, false);
    Keep(product, 1);
  }

  __aicore__ inline Halves Load(uint32_t slot, const L1Matrix& x) {
    LoadLeft(Lefts::Get<bfloat16_t>(slot), x);
    ports_.AwaitLoads();
    return Lefts::Get<bfloat16_t>(slot);
  }

  __aicore__ inline void Add(uint32_t product, const Halves& left, const Halves& right, uint32_t nextRight,
                             bool first) const {
    for (uint32_t item = 0; item < items_; ++item) {
      Mmad(SumOf(product, item), left[item * kSize], right[item * nextRight],
           MmadParams(kSide, kSide, kSide, 0, false, first));
    }
  }

  __aicore__ inline void Keep(uint32_t product, uint32_t part) {
    sum_.HandOver();
    // The second product's corner would overwrite a block of Akk.
    const uint32_t side = product == 1 ? kBlock : kSide;
    for (uint32_t item = 0; item < items_; ++item) {
      for (uint32_t at = 0; at < kSide; at += side) {
        KeepSum(Part(Result(product), part)[item].Rows(at, side).Columns(at, side),
                SumOf(product, item)[at * (kSide + kBlock)], side, side);
      }
    }
    SetFlag<HardEvent::FIX_MTE1>(kResultKept);
  }

  CubePorts& ports_;
  const uint32_t items_;
  Sum& sum_ = ports_.sums[0];
};

}  // namespace chunk
}  // namespace k3
