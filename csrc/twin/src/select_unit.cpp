// Comparisons, and the instructions that choose elements by bits. Bit i is bit i % 8 of byte i / 8.
#include <algorithm>
#include <utility>

#include "elements.h"
#include "lanes.h"

namespace twin {
namespace {

using enum DType;

// On A3, Select passes its scalar, or the address of its bits, through the UB's last 8 KiB.
constexpr uint64_t kSelectScratch = 184 * kKiB;

bool Bit(const uint8_t* bits, uint64_t i) { return bits[i / 8] >> i % 8 & 1; }

void CheckComparable(const Call& call, Comparison comparison, DType type, bool toRegister) {
  if (OnA5() && !toRegister) return RequireWord(call, type);
  if (type != kInt32 || toRegister) return RequireType(call, type, {kHalf, kFloat});
  if (comparison != Comparison::kEqual) Refuse(call, "dtype int32_t: A3 compares it only with CMPMODE::EQ");
}

void PrepareSelect(const Call& call, Selection selection, DType type) {
  Machine& machine = Machine::Running();
  if (selection != Selection::kSameBits) {
    const uint64_t bytes = 32 * (selection == Selection::kScalar ? SizeOf(type) : 4);
    const Operand scratch{{Space::kUb, type, kSelectScratch, kSelectScratch, kSelectScratch + bytes}};
    Access written(scratch.view, kWrite, bytes);
    written.defined = false;
    if (machine.Issue({call, Pipe::kV, {&written, 1}, 1, {&scratch, 1}, 32}))
      std::memset(machine.Data(scratch.view), 0xFF, bytes);
  }
  machine.Order(call, Pipe::kV, Pipe::kV);
}

}  // namespace

void Compare(const Call& call, Comparison comparison, const Extent& given, const View* target,
             const Operand& a, const Operand* b, double scalar) {
  const DType type = a.view.type;
  CheckComparable(call, comparison, type, !target);
  const uint32_t size = SizeOf(type);
  if (given.form == Extent::kCount && given.count * size % kRepeatBytes)
    Refuse(call, "%ld bytes are not whole repeats of 256, and the device would drop the rest",
           given.count * size);
  // When it writes a tensor, A3 compares every lane whatever the mask is.
  const bool ignoresMask = target && !OnA5() && given.form != Extent::kCount && !CurrentModes().counter;
  const Lanes lanes(call, ignoresMask ? Extent::Mask(kRepeatBytes / size, given.repeats) : given, size);
  if (lanes.Empty()) return;
  if (!target) RequireRange(call, "the number of repeats", lanes.repeats, 1, 1);
  const View bits = target ? *target : View{Space::kUb};
  RequireView(call, "dst", bits, Space::kUb, kBlockBytes);
  RequireType(call, bits.type, {kInt8, kUint8});
  const Operand operands[] = {{bits, 0, 0}, lanes.Place("a source", a), lanes.Place("a source", b ? *b : a)};
  RequireStrides(call, operands, b ? UINT8_MAX : UINT16_MAX, UINT8_MAX);
  const uint32_t bytes = lanes.width / 8;
  std::vector<Access>& accesses = NoAccesses();
  for (int i = 1; i <= (b ? 2 : 1); ++i) {
    if (target) lanes.CheckResults(bits, bytes, bytes, operands[i]);
    lanes.AddAccesses(accesses, operands[i], kRead);
  }
  if (target) accesses.emplace_back(bits, kWrite, lanes.repeats * bytes);
  if (!target) CurrentModes().comparison.emplace();
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, lanes.repeats, {operands, b ? 3u : 2u}, lanes.Reach(0)}))
    return;

  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    uint8_t result[kMaxLanes / 8] = {};
    lanes.ForEach(repeat, [&](uint32_t i) {
      const Exact second = b ? Load(type, ElementOf(operands[2], repeat, i)) : scalar;
      result[i / 8] |= Holds(comparison, Load(type, ElementOf(operands[1], repeat, i)), second) << i % 8;
    });
    std::memcpy(target ? machine.Data(bits) + repeat * bytes : CurrentModes().comparison->data(), result,
                bytes);
  }
}

void StoreComparison(const Call& call, const View& target) {
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  const auto& bits = CurrentModes().comparison;
  if (!bits) Refuse(call, "uninitialised: no Compare has written the register");
  const Access access(target, kWrite, bits->size());
  Machine& machine = Machine::Running();
  if (machine.Issue({call, Pipe::kV, {&access, 1}}))
    std::memcpy(machine.Data(target), bits->data(), bits->size());
}

void Select(const Call& call, Selection selection, const Extent& extent, const Operand& target,
            const View& bits, const Operand& a, const Operand* b, double scalar) {
  const DType type = target.view.type;
  OnA5() ? RequireWord(call, type) : RequireType(call, type, {kHalf, kFloat});
  RequireType(call, bits.type, {kUint8, kUint16, kUint32, kUint64});
  if ((selection == Selection::kScalar) != !b)
    Refuse(call, "selMode is for a %s, and src1 is none", b ? "scalar" : "tensor");
  const Lanes lanes(call, extent, SizeOf(type));
  if (lanes.Empty()) return;
  RequireView(call, "selMask", bits, Space::kUb, kBlockBytes);
  const Operand operands[] = {lanes.Place("dst", target), lanes.Place("a source", a),
                              lanes.Place("a source", b ? *b : a)};
  RequireStrides(call, operands, UINT8_MAX, UINT8_MAX);
  if (!OnA5()) PrepareSelect(call, selection, type);
  const uint64_t step = selection == Selection::kSameBits ? 0 : lanes.width,
                 last = step ? lanes.repeats - 1 : 0;
  std::vector<Access>& accesses = NoAccesses();
  accesses.emplace_back(bits, kRead, (last * step + lanes.Reach(last) + 7) / 8);
  for (int i = 1; i <= (b ? 2 : 1); ++i) {
    lanes.CheckOverlap(operands[0], operands[i], false);
    lanes.AddAccesses(accesses, operands[i], kRead);
  }
  lanes.AddAccesses(accesses, operands[0], kWrite);
  Machine& machine = Machine::Running();
  const bool computes =
      machine.Issue({call, Pipe::kV, accesses, lanes.repeats, {operands, b ? 3u : 2u}, lanes.Reach(0)});
  if (!OnA5() && selection == Selection::kTensor && extent.form == Extent::kCount)
    machine.Order(call, Pipe::kV, Pipe::kV);
  if (!computes) return;

  const std::vector<uint8_t> chosen(machine.Data(bits), machine.Data(bits) + accesses[0].bytes);
  uint8_t other[4];
  Store(type, other, scalar);
  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    lanes.ForEach(repeat, [&](uint32_t i) {
      const uint8_t* from = Bit(chosen.data(), repeat * step + i) ? ElementOf(operands[1], repeat, i)
                            : b                                   ? ElementOf(operands[2], repeat, i)
                                                                  : other;
      std::memmove(ElementOf(operands[0], repeat, i), from, SizeOf(type));
    });
  }
}

uint64_t Pack(const Call& call, const View& target, const Operand& source, const Pattern& pattern,
              int64_t count, int64_t repeats) {
  RequireWord(call, source.view.type);
  RequireRange(call, "mask", count, 1, INT32_MAX);
  RequireRange(call, "repeatTimes", repeats, LeastExtent(), UINT16_MAX);
  RequireStrides(call, {&source, 1}, UINT8_MAX, UINT16_MAX);
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  RequireView(call, "src0", source.view, Space::kUb, kBlockBytes);
  ResetMask();
  if (repeats == 0) return 0;
  const uint64_t size = SizeOf(source.view.type);
  Machine& machine = Machine::Running();
  std::vector<Access>& accesses = NoAccesses();
  AddRows(accesses, source, kRead, count, repeats);
  uint64_t end = 0, kept = repeats * ((count + pattern.period - 1 - pattern.first) / pattern.period);
  for (const Access& access : accesses) end = std::max(end, access.End());
  const uint8_t* bits = nullptr;
  const uint64_t bitsStride = pattern.repeatStride * kBlockBytes;
  if (pattern.bits) {
    RequireView(call, "src1Pattern", *pattern.bits, Space::kUb, kBlockBytes);
    RequireType(call, pattern.bits->type, {size == 2 ? kUint16 : kUint32});
    RequireRange(call, "src1RepeatStride", pattern.repeatStride, 0, UINT8_MAX);
    machine.CheckAccess(call,
                        accesses.emplace_back(*pattern.bits, kRead, (count + 7) / 8, repeats, bitsStride));
    bits = machine.Data(*pattern.bits);
    kept = 0;
    // A run that moves no data has no bits, and keeps nothing.
    for (int64_t i = 0; machine.Computes() && i < repeats * count; ++i)
      kept += Bit(bits + i / count * bitsStride, i % count);
  }
  if (kept) accesses.emplace_back(target, kWrite, kept * size);
  if (source.view.address != target.address && source.view.address < target.address + kept * size &&
      target.address < end)
    Refuse(call, "overlap: the target covers a part of the source");
  const Operand operands[] = {{target}, {source.view, source.blockStride, 8 * source.blockStride}};
  if (!machine.Issue(
          {call, Pipe::kV, accesses, repeats * ((count * size + kRepeatBytes - 1) / kRepeatBytes), operands}))
    return kept;

  std::vector<uint8_t> packed(kept * size);
  uint8_t* to = packed.data();
  const uint8_t* from = machine.Data(source.view);
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (int64_t i = pattern.first; i < count; i += pattern.period) {
      if (bits && !Bit(bits + repeat * bitsStride, i)) continue;
      std::memcpy(std::exchange(to, to + size), from + OffsetOf(source, repeat, i), size);
    }
  }
  std::ranges::copy(packed, machine.Data(target));
  return kept;
}

}  // namespace twin
