#include "lanes.h"

#include <bit>
#include <unordered_map>

namespace twin {

void RequireWord(const Call& call, DType type) {
  using enum DType;
  RequireType(call, type, {kHalf, kBFloat16, kFloat, kInt16, kUint16, kInt32, kUint32});
}

void RequireStrides(const Call& call, std::span<const Operand> operands, int64_t mostBlock,
                    int64_t mostRepeat) {
  for (const Operand& operand : operands) {
    RequireRange(call, "a block stride", operand.blockStride, 0, mostBlock);
    RequireRange(call, "a repeat stride", operand.repeatStride, 0, mostRepeat);
  }
}

std::vector<Access>& NoAccesses() {
  static std::vector<Access> accesses;
  accesses.clear();
  return accesses;
}

void AddRows(std::vector<Access>& accesses, const Operand& operand, bool write, uint64_t count,
             uint64_t repeats) {
  const uint64_t bytes = count * SizeOf(operand.view.type), blocks = bytes / kBlockBytes;
  const uint64_t blockStride = operand.blockStride * kBlockBytes,
                 repeatStride = operand.repeatStride * kBlockBytes;
  if (blocks)
    accesses.emplace_back(operand.view, write, kBlockBytes, blocks, blockStride, repeats, repeatStride);
  View rest = operand.view;
  rest.address += blocks * blockStride;
  if (bytes % kBlockBytes) accesses.emplace_back(rest, write, bytes % kBlockBytes, repeats, repeatStride);
}

Lanes::Lanes(const Call& call, const Extent& extent, uint32_t widestBytes, int64_t mostRepeats)
    : width(kRepeatBytes / widestBytes),
      call_(call),
      dense_(extent.form == Extent::kCount && extent.setsMask) {
  const int64_t least = LeastExtent();
  Modes& modes = CurrentModes();
  if (dense_) ResetMask();
  counted_ = dense_ || modes.counter;
  if (extent.setsMask && extent.form == Extent::kBits) modes.mask = {extent.bits[0], extent.bits[1]};
  if (extent.setsMask && extent.form == Extent::kPrefix) {
    // A3 would take the lanes' bits for the count.
    if (counted_ && !OnA5())
      Refuse(call, "wrong mode: a mask of lanes needs SetMaskNorm after\n  %s",
             Describe(Machine::Running().Current(), *modes.counter).c_str());
    if (!counted_) RequireRange(call, "the mask's length", extent.count, least, width);
    modes.mask =
        counted_ ? std::array{static_cast<uint64_t>(extent.count), uint64_t{0}} : FirstBits(extent.count);
  }
  if (counted_) {
    const int64_t count = dense_ ? extent.count : modes.mask[0];
    RequireRange(call, "count", count, least, INT32_MAX);
    repeats = (count + width - 1) / width;
    reach_ = width;
    lastReach_ = count - (repeats - 1) * width;
    return;
  }
  RequireRange(call, "repeatTime", extent.repeats, least, mostRepeats);
  // The core's mask may have more bits than this type has lanes.
  const auto [lowLanes, highLanes] = FirstBits(extent.setsMask ? kMaxLanes : width);
  const uint64_t low = modes.mask[0] & lowLanes, high = modes.mask[1] & highLanes;
  bits_ = std::bitset<kMaxLanes>(high) << 64 | std::bitset<kMaxLanes>(low);
  reach_ = lastReach_ = high ? 64 + std::bit_width(high) : std::bit_width(low);
  RequireRange(call, "the mask's length", reach_, least, width);
  sparse_ = std::array{low, high} != FirstBits(reach_);
  repeats = reach_ ? extent.repeats : 0;
}

Operand Lanes::Place(const char* name, const Operand& operand) const {
  RequireView(call_, name, operand.view, Space::kUb, kBlockBytes);
  return dense_ ? Operand{operand.view, 1, width * SizeOf(operand.view.type) / kBlockBytes} : operand;
}

void Lanes::AddAccesses(std::vector<Access>& accesses, const Operand& operand, bool write) const {
  const uint32_t size = SizeOf(operand.view.type), perBlock = kBlockBytes / size;
  if (dense_) {
    accesses.emplace_back(operand.view, write, Count() * size);
  } else if (!sparse_) {
    ForEachPart([&](uint64_t first, uint64_t count) {
      Operand part = operand;
      part.view.address += OffsetOf(operand, first, 0);
      AddRows(accesses, part, write, Reach(first), count);
    });
  }
  for (uint32_t lane = 0; sparse_ && lane < reach_; ++lane) {
    if (!Has(lane)) continue;
    const uint32_t first = lane;
    while (lane + 1 < reach_ && (lane + 1) % perBlock != 0 && Has(lane + 1)) ++lane;
    View view = operand.view;
    view.address += OffsetOf(operand, 0, first);
    accesses.emplace_back(view, write, (lane + 1 - first) * size, repeats,
                          operand.repeatStride * kBlockBytes);
  }
}

void Lanes::CheckOverlap(const Operand& target, const Operand& source, bool mayAccumulate) const {
  const auto blocks = [&](const Operand& x, uint64_t repeat) {
    return (Reach(repeat) * SizeOf(x.view.type) + kBlockBytes - 1) / kBlockBytes;
  };
  const auto block = [](const Operand& x, uint64_t repeat, uint64_t i) {
    return x.view.address / kBlockBytes + repeat * x.repeatStride + i * x.blockStride;
  };
  const auto last = [&](const Operand& x) { return block(x, repeats - 1, blocks(x, repeats - 1) - 1); };
  if (last(target) < block(source, 0, 0) || last(source) < block(target, 0, 0)) return;
  const bool sameWidth = SizeOf(target.view.type) == SizeOf(source.view.type);
  const bool inPlace = sameWidth && target.view.address == source.view.address &&
                       target.blockStride == source.blockStride && target.repeatStride == source.repeatStride;
  if (inPlace && (repeats == 1 || target.repeatStride >= blocks(target, 0) * target.blockStride)) return;

  // The repeat, and the place in it, that last wrote each block.
  std::unordered_map<uint64_t, std::pair<uint64_t, uint64_t>> written;
  for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
    for (uint64_t i = 0; i < blocks(source, repeat); ++i) {
      if (written.contains(block(source, repeat, i)) && !mayAccumulate) {
        Refuse(call_, "overlap: repeat %lu reads what an earlier repeat wrote", repeat);
      }
    }
    for (uint64_t i = 0; i < blocks(target, repeat); ++i) written[block(target, repeat, i)] = {repeat, i};
    // A narrowing cast may pack its result over its source.
    if (SizeOf(target.view.type) < SizeOf(source.view.type)) continue;
    for (uint64_t i = 0; i < blocks(source, repeat); ++i) {
      const auto writer = written.find(block(source, repeat, i));
      if (writer != written.end() && writer->second.first == repeat &&
          (writer->second.second != i || !sameWidth)) {
        Refuse(call_, "overlap: the target covers a part of a source in repeat %lu", repeat);
      }
    }
  }
}

void Lanes::CheckResults(const View& target, uint64_t bytes, uint64_t stride, const Operand& source) const {
  const uint64_t blocks = (reach_ * SizeOf(source.view.type) + kBlockBytes - 1) / kBlockBytes;
  for (uint64_t repeat = 1; repeat < repeats; ++repeat) {
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t begin =
          source.view.address + (repeat * source.repeatStride + i * source.blockStride) * kBlockBytes;
      if (begin + kBlockBytes <= target.address) continue;
      // The last of the earlier results that starts before the block ends.
      const uint64_t writer =
          stride ? std::min((begin + kBlockBytes - 1 - target.address) / stride, repeat - 1) : 0;
      if (begin < target.address + writer * stride + bytes)
        Refuse(call_, "overlap: repeat %lu reads what an earlier repeat wrote", repeat);
    }
  }
}

}  // namespace twin
