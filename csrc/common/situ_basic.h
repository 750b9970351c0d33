// Loads the tiles of SiTU's input, for A3.
#pragma once

#include "common/situ_activation.h"
#include "common/situ_tile.h"

namespace k3 {

// As many as the UB holds, since each instruction's start-up costs as much as 2,000 elements.
constexpr uint32_t kSituElements = 6 * kKiB;

template <typename T, typename Y>
struct SituPlan {
  using Low = InUb<0, kSituElements * sizeof(float), 3>;
  // Wider results take the place of one input.
  using In = InUb<Low::kEnd, kSituElements * sizeof(bfloat16_t), 8 / sizeof(T) + 1 - sizeof(Y)>;
  using Addends = InUb<In::kEnd, kBankSkew, 2>;
  using Out = InUb<Addends::kEnd, kSituElements * sizeof(Y), 2>;
  using High = InUb<kUbBytes - 2 * Low::kBytes - kBankSkew, Low::kBytes, 2>;
  static_assert(kSituElements % kBankSkew == 0 && kSituElements / kRepeatFloats <= UINT8_MAX);
};

// Loads tiles from an input of type `T`, and activates them. A tile takes Load(0), ActivateGate, Load(1) and
// Activate, so that its second half has time to arrive.
template <typename T, typename Y = uint8_t, typename Plan = SituPlan<T, Y>>
class Situ : public SituTiles<T, Y, typename Plan::Out>, public SituActivation<Plan> {
  using In = typename Plan::In;
  using High = typename Plan::High;

 public:
  // The UB between these is the kernel's own. It starts in step with Low.
  static constexpr uint32_t kFreeStart = Plan::Out::kEnd, kFreeEnd = High::kEnd - 2 * High::kBytes;
  static_assert(Situ::kMaxColumns * sizeof(T) <= In::kBytes);

  __aicore__ inline Situ(GM_ADDR x, GM_ADDR y, const SituArguments& arguments)
      : SituTiles<T, Y, typename Plan::Out>(y, arguments), SituActivation<Plan>(arguments), x_(Global(x)) {}

  // Ends with a barrier.
  __aicore__ inline void Load(const SituTile& tile, uint32_t half) {
    LoadHalf<T>(Situ::Half(half), x_, half, tile);
    Barrier();
  }

  // Both halves, with nothing in between.
  __aicore__ inline void LoadAndActivate(const SituTile& tile) {
    Load(tile, 0);
    this->ActivateGate(tile.Count());
    Load(tile, 1);
    this->Activate(tile.Count());
  }

  // From any matrix with the columns of x.
  template <typename U>
  __aicore__ inline void LoadHalf(const Floats& target, const Bytes& matrix, uint32_t half,
                                  const SituTile& tile) {
    constexpr uint32_t kSize = sizeof(U);
    const GmRows source = this->template HalfOf<U>(matrix, half, tile);
    const uint32_t pitch = tile.Pitch(), step = In::kBytes / (pitch * kSize);
    const uint32_t loaded = DivideUp(source.bytes, kBlockBytes) * kBlockBytes / kSize;
    if (loaded < pitch) {
      Duplicate(target, 0.0f, tile.Count());
      Barrier();
    }
    for (uint32_t row = 0; row < tile.rows; row += step) {
      const uint32_t rows = Lesser(step, tile.rows - row), together = loaded < pitch ? 1 : rows;
      inQueue_.Request(source.Slice(row, rows));
      const LocalTensor<U> raw = inQueue_.template Receive<U>();
      for (uint32_t r = 0; r < rows; r += together)
        Widen(target[(row + r) * pitch], raw[r * loaded], together * loaded);
      inQueue_.Release();
    }
  }

 private:
  __aicore__ static inline void Widen(const Floats& target, const Floats& source, uint32_t count) {
    DataCopy(target, source, count);
  }
  template <typename U>
  __aicore__ static inline void Widen(const Floats& target, const LocalTensor<U>& source, uint32_t count) {
    Cast(target, source, sizeof(U) == sizeof(float) ? RoundMode::CAST_RINT : RoundMode::CAST_NONE, count);
  }

  Bytes x_;
  InQueue<In> inQueue_;
};

}  // namespace k3
