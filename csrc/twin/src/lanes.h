// Which elements a vector instruction takes, and where each operand keeps them.
#pragma once

#include <bitset>
#include <cstring>
#include <vector>

#include "machine.h"

namespace twin {

constexpr uint32_t kMaxLanes = 128;

inline bool OnA5() { return Machine::Running().launch.chip.architecture == kA5.architecture; }
inline Modes& CurrentModes() { return Machine::Running().Current().modes; }
// As a call over a count leaves it.
inline void ResetMask() {
  CurrentModes().mask = {UINT64_MAX, UINT64_MAX};
  CurrentModes().counter.reset();
}
inline std::array<uint64_t, 2> FirstBits(uint32_t count) {
  const auto word = [](int64_t bits) {
    return bits >= 64 ? UINT64_MAX : bits <= 0 ? 0 : (uint64_t{1} << bits) - 1;
  };
  return {word(count), word(int64_t{count} - 64)};
}

// A3 passes over a call without elements. A5 does not promise to.
inline int64_t LeastExtent() { return OnA5(); }

// Calls `body` with a value of the type that `type` names.
template <typename Body>
void WithType(DType type, Body body) {
  using enum DType;
  switch (type) {
    case kHalf:
      return body(Half());
    case kBFloat16:
      return body(BFloat16());
    case kFloat:
      return body(float());
    case kInt16:
      return body(int16_t());
    case kUint16:
      return body(uint16_t());
    case kInt32:
      return body(int32_t());
    case kUint32:
      return body(uint32_t());
    default:
      __builtin_unreachable();
  }
}

// Of 16 or 32 bits.
void RequireWord(const Call& call, DType type);
void RequireStrides(const Call& call, std::span<const Operand> operands, int64_t mostBlock,
                    int64_t mostRepeat);
// An empty list. It is reused from call to call, since only one core runs at a time.
std::vector<Access>& NoAccesses();
// The first `count` elements of each repeat, which may be more than its eight blocks.
void AddRows(std::vector<Access>& accesses, const Operand& operand, bool write, uint64_t count,
             uint64_t repeats);

inline uint64_t OffsetOf(const Operand& operand, uint64_t repeat, uint64_t lane) {
  const uint64_t byte = lane * SizeOf(operand.view.type);
  return (repeat * operand.repeatStride + byte / kBlockBytes * operand.blockStride) * kBlockBytes +
         byte % kBlockBytes;
}
inline uint8_t* ElementOf(const Operand& operand, uint64_t repeat, uint64_t lane) {
  return Machine::Running().Data(operand.view) + OffsetOf(operand, repeat, lane);
}

// A NaN wins both.
template <typename Lane>
Lane Larger(Lane a, Lane b) {
  return a > b || a != a ? a : b;
}

template <typename Lane>
Lane Smaller(Lane a, Lane b) {
  return a < b || a != a ? a : b;
}

class Lanes {
 public:
  // The widest operand, of 16 bits or more, sets how many lanes a repeat has. It changes the core's mask, as
  // the call would.
  Lanes(const Call& call, const Extent& extent, uint32_t widestBytes, int64_t mostRepeats = 255);

  bool Empty() const { return repeats == 0; }
  // An operand of the count form is dense, whatever its width.
  Operand Place(const char* name, const Operand& operand) const;
  void AddAccesses(std::vector<Access>& accesses, const Operand& operand, bool write) const;
  // Refuses a source that the instruction itself would overwrite in part, or before reading it.
  void CheckOverlap(const Operand& target, const Operand& source, bool mayAccumulate) const;
  // The same for a reduction, whose repeats each leave `bytes` of results, `stride` bytes apart.
  void CheckResults(const View& target, uint64_t bytes, uint64_t stride, const Operand& source) const;

  // One past the last lane that takes part in `repeat`.
  uint32_t Reach(uint64_t repeat) const { return repeat + 1 == repeats ? lastReach_ : reach_; }
  bool Has(uint32_t lane) const { return !sparse_ || bits_[lane]; }
  // Whether the repeats follow from a number of elements, and that number.
  bool Counted() const { return counted_; }
  uint64_t Count() const { return (repeats - 1) * width + lastReach_; }

  template <typename Each>
  void ForEach(uint64_t repeat, Each each) const {
    for (uint32_t lane = 0; lane < Reach(repeat); ++lane) {
      if (Has(lane)) each(lane);
    }
  }

  // Calls `each(first repeat, repeats)` for each run of repeats that have the same lanes.
  template <typename Each>
  void ForEachPart(Each each) const {
    const uint64_t alike = lastReach_ == reach_ ? repeats : repeats - 1;
    if (alike) each(0, alike);
    if (alike < repeats) each(alike, 1);
  }

  template <typename T, typename Lane>
  void Gather(Lane* __restrict lanes, const uint8_t* data, const Operand& operand, uint64_t repeat) const {
    Visit<T>(data, operand, repeat, [&](const uint8_t* at, uint32_t first, uint32_t count) {
      const T* __restrict elements = reinterpret_cast<const T*>(at);
      for (uint32_t i = 0; i < count; ++i) lanes[first + i] = static_cast<Lane>(elements[i]);
    });
  }

  template <typename T, typename Lane>
  void Scatter(uint8_t* data, const Lane* __restrict lanes, const Operand& operand, uint64_t repeat) const {
    Visit<T>(data, operand, repeat, [&](uint8_t* at, uint32_t first, uint32_t count) {
      T* __restrict elements = reinterpret_cast<T*>(at);
      for (uint32_t i = 0; i < count; ++i) elements[i] = static_cast<T>(lanes[first + i]);
    });
  }

  const uint32_t width;
  uint64_t repeats;

 private:
  // Calls `run(address, first lane, lanes)` for each run of lanes that lie side by side.
  template <typename T, typename Byte, typename Run>
  void Visit(Byte* data, const Operand& operand, uint64_t repeat, Run run) const {
    constexpr uint32_t kPerBlock = kBlockBytes / sizeof(T);
    data += repeat * operand.repeatStride * kBlockBytes;
    const uint32_t reach = Reach(repeat);
    const uint32_t step = sparse_ ? 1 : operand.blockStride == 1 ? reach : kPerBlock;
    for (uint32_t lane = 0; lane < reach; lane += step) {
      if (!Has(lane)) continue;
      run(data + lane / kPerBlock * operand.blockStride * kBlockBytes + lane % kPerBlock * sizeof(T), lane,
          std::min(step, reach - lane));
    }
  }

  const Call& call_;
  // Whether it is the count form, which takes no strides.
  const bool dense_;
  bool counted_, sparse_ = false;
  std::bitset<kMaxLanes> bits_;
  uint32_t reach_, lastReach_;
};

}  // namespace twin
