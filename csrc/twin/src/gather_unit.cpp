// Gathers. What they read follows from the offsets, so a run that moves no data reads nothing.
#include <algorithm>

#include "lanes.h"

namespace twin {
namespace {

struct Piece {
  uint64_t to, from;  // in bytes, from the starts of the target and the source
};

// Adds the source's accesses and the target's to those of the offsets, and moves the pieces of `bytes` each.
void Collect(const Call& call, std::vector<Access>& accesses, std::vector<Piece> pieces, uint32_t bytes,
             const std::vector<Access>& writes, std::span<const Operand> operands, const View& source,
             uint64_t repeats, uint32_t lanes) {
  const View& target = operands[0].view;
  std::ranges::sort(pieces, {}, &Piece::from);
  bool overlaps = source.address == target.address;
  for (const Access& write : writes) {
    write.ForEachRun([&](uint64_t address, uint64_t run) {
      const auto next = std::ranges::partition_point(
          pieces, [&](const Piece& piece) { return source.address + piece.from + bytes <= address; });
      overlaps |= next != pieces.end() && source.address + next->from < std::min(address + run, source.end);
    });
  }
  if (overlaps) Refuse(call, "overlap: the source and the target share memory");
  const size_t first = accesses.size();
  for (const Piece& piece : pieces) {
    if (piece.from % bytes)
      Refuse(call, "not aligned: the offset %lu is no multiple of %u", piece.from, bytes);
    View view = source;
    view.address += piece.from;
    if (accesses.size() > first && view.address <= accesses.back().End()) {
      accesses.back().bytes = view.address + bytes - accesses.back().view.address;
    } else {
      accesses.emplace_back(view, kRead, bytes);
    }
  }
  accesses.insert(accesses.end(), writes.begin(), writes.end());
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, repeats, operands, lanes})) return;
  for (const Piece& piece : pieces)
    std::memmove(machine.Data(target) + piece.to, machine.Data(source) + piece.from, bytes);
}

// They are checked first, since they are read before the instruction is issued.
const uint32_t* ReadOffsets(const Call& call, std::vector<Access>& accesses, const View& offsets) {
  Machine& machine = Machine::Running();
  for (const Access& access : accesses) machine.CheckAccess(call, access);
  return machine.Computes() ? reinterpret_cast<const uint32_t*>(machine.Data(offsets)) : nullptr;
}

}  // namespace

void Gather(const Call& call, const Extent& extent, const Operand& target, const View& source,
            const View& offsets, uint32_t base) {
  RequireWord(call, source.type);
  const uint32_t size = SizeOf(source.type);
  const Lanes lanes(call, extent, size);
  // A3's routine keeps the number of whole repeats in 8 bits.
  if (extent.form == Extent::kCount && !OnA5())
    RequireRange(call, "count", extent.count, 0, 256 * lanes.width - 1);
  if (lanes.Empty()) return;
  RequireView(call, "src", source, Space::kUb, kBlockBytes);
  RequireView(call, "srcOffset", offsets, Space::kUb, kBlockBytes);
  const Operand placed = lanes.Place("dst", target);
  RequireStrides(call, {&placed, 1}, 1, UINT16_MAX);
  std::vector<Access> accesses, writes;
  lanes.AddAccesses(accesses, {offsets, 1, lanes.width / 8}, kRead);
  lanes.AddAccesses(writes, placed, kWrite);
  const uint32_t* offset = ReadOffsets(call, accesses, offsets);
  std::vector<Piece> pieces;
  for (uint64_t repeat = 0; offset && repeat < lanes.repeats; ++repeat) {
    lanes.ForEach(repeat, [&](uint32_t i) {
      const uint64_t from = offset[repeat * lanes.width + i];
      if (OnA5() && size == 2) RequireRange(call, "an offset", from, 0, (1 << 17) - 1);
      pieces.push_back({OffsetOf(placed, repeat, i), base + from});
    });
  }
  Collect(call, accesses, std::move(pieces), size, writes, {&placed, 1}, source, lanes.repeats,
          lanes.Reach(0));
}

void GatherBlocks(const Call& call, const Operand& target, const View& source, const View& offsets,
                  int64_t repeats) {
  constexpr uint64_t kBlocks = kRepeatBytes / kBlockBytes;
  if (!OnA5()) RequireType(call, source.type, {DType::kUint16, DType::kUint32});
  RequireRange(call, "repeatTime", repeats, LeastExtent(), 255);
  RequireStrides(call, {&target, 1}, UINT8_MAX, UINT8_MAX);
  RequireView(call, "dst", target.view, Space::kUb, kBlockBytes);
  RequireView(call, "src", source, Space::kUb, kBlockBytes);
  RequireView(call, "offset", offsets, Space::kUb, kBlockBytes);
  if (repeats == 0) return;
  std::vector<Access> accesses = {{offsets, kRead, repeats * kBlocks * sizeof(uint32_t)}}, writes;
  AddRows(writes, target, kWrite, kRepeatBytes / SizeOf(source.type), repeats);
  const uint32_t* offset = ReadOffsets(call, accesses, offsets);
  std::vector<Piece> pieces;
  for (uint64_t i = 0; offset && i < repeats * kBlocks; ++i)
    pieces.push_back(
        {(i / kBlocks * target.repeatStride + i % kBlocks * target.blockStride) * kBlockBytes, offset[i]});
  Collect(call, accesses, std::move(pieces), kBlockBytes, writes, {&target, 1}, source, repeats, 0);
}

}  // namespace twin
