#include "lanes.h"

namespace twin {

void SetCounterMode(const Call& call, bool on) {
  CurrentModes().counter = on ? std::optional(call) : std::nullopt;
}

void SetMask(const Call&, uint64_t high, uint64_t low) { CurrentModes().mask = {low, high}; }

void SetMaskLength(const Call& call, int64_t lanes, uint32_t elementBytes) {
  RequireRange(call, "the mask's length", lanes, 0, std::min(kMaxLanes, kRepeatBytes / elementBytes));
  CurrentModes().mask = FirstBits(lanes);
}

void SetCastScale(const Call&, float scale) { CurrentModes().castScale = scale; }

void SetPadding(uint64_t value) { CurrentModes().padding = value; }

void AtomicCopies(const Call& call, VectorOp op, DType type) {
  using enum DType;
  RequireType(call, type, {kInt8, kInt16, kHalf, kBFloat16, kInt32, kFloat});
  CurrentModes().atomic = {call, op, type};
}

void PlainCopies() { CurrentModes().atomic.reset(); }

}  // namespace twin
