// Transposes. Each takes the time of copying its bytes within the UB, which is the vendor's rate for it.
#include "lanes.h"

namespace twin {
namespace {

using enum DType;

constexpr uint32_t kSide = 16;

bool Overlap(const Access& a, const Access& b) {
  return a.view.address < b.End() && b.view.address < a.End();
}

void RequireTransposable(const Call& call, DType type) {
  if (OnA5() && SizeOf(type) < 8) return;
  RequireType(call, type, {kInt8, kUint8, kInt16, kUint16, kHalf, kInt32, kUint32, kFloat});
}

// Issues the instruction with the cost of `bytes`, and returns whether to carry it out.
bool IssueMove(const Call& call, std::span<const Access> accesses, uint64_t bytes) {
  const Operand operands[] = {{accesses.back().view}, {accesses.front().view}};
  return Machine::Running().Issue(
      {call, Pipe::kV, accesses, (bytes + kRepeatBytes - 1) / kRepeatBytes, operands});
}

// Each of `matrices` goes from [rows, columns] to [columns, rows].
void Turn(const View& target, const View& source, uint64_t matrices, uint64_t rows, uint64_t columns) {
  const uint64_t size = SizeOf(source.type), area = rows * columns;
  const uint8_t* data = Machine::Running().Data(source);
  const std::vector<uint8_t> from(data, data + matrices * area * size);
  uint8_t* to = Machine::Running().Data(target);
  for (uint64_t i = 0; i < matrices * area; ++i)
    std::memcpy(to + (i / area * area + i % columns * rows + i % area / columns) * size, &from[i * size],
                size);
}

}  // namespace

void TransposeSquare(const Call& call, const View& target, const View& source) {
  RequireType(call, source.type, {kInt16, kUint16, kHalf});
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  RequireView(call, "src", source, Space::kUb, kBlockBytes);
  const Access accesses[] = {{source, kRead, kFractalBytes}, {target, kWrite, kFractalBytes}};
  if (source.address != target.address && Overlap(accesses[0], accesses[1]))
    Refuse(call, "overlap: the target covers a part of the source");
  if (IssueMove(call, accesses, kFractalBytes)) Turn(target, source, 1, kSide, kSide);
}

void MoveChannels(const Call& call, const View& target, const View& source, const View& scratch, uint32_t n,
                  uint32_t c, uint64_t hw, bool toLast) {
  RequireTransposable(call, source.type);
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  RequireView(call, "src", source, Space::kUb, kBlockBytes);
  RequireView(call, "sharedTmpBuffer", scratch, Space::kUb, kBlockBytes);
  RequireRange(call, "nSize", n, 0, UINT16_MAX);
  RequireRange(call, "cSize", c, 0, 4095);
  RequireRange(call, "hSize * wSize", hw, 0, 4095);
  const uint64_t size = SizeOf(source.type), bytes = uint64_t{n} * c * hw * size;
  if (hw * size % kBlockBytes)
    Refuse(call, "not aligned: hSize * wSize is %lu bytes, not whole blocks of 32", hw * size);
  if (bytes == 0) return;
  Access accesses[] = {
      {source, kRead, bytes},
      {scratch, kWrite, (toLast ? c + 2 : 2 * c + 1) * (size == 1 ? 2 : 1) * uint64_t{kFractalBytes}},
      {target, kWrite, bytes}};
  accesses[1].defined = false;
  if (Overlap(accesses[0], accesses[2])) Refuse(call, "overlap: the source and the target share memory");
  if (!IssueMove(call, accesses, bytes)) return;
  std::memset(Machine::Running().Data(scratch), 0xFF, accesses[1].bytes);
  Turn(target, source, n, toLast ? c : hw, toLast ? hw : c);
}

// Column j of the 16 sources becomes target j. For 32 bits that takes two blocks, and for 8 bits half of one.
void TransposeBlocks(const Call& call, const BlockLists& lists) {
  RequireTransposable(call, lists.sources[0].type);
  RequireRange(call, "repeatTimes", lists.repeats, 0, 255);
  RequireRange(call, "dstRepStride", lists.targetStride, 0, UINT16_MAX);
  RequireRange(call, "srcRepStride", lists.sourceStride, 0, UINT16_MAX);
  if (lists.repeats == 0) return;
  const uint32_t size = SizeOf(lists.sources[0].type), bytes = size == 1 ? kSide : kBlockBytes;
  std::vector<Access>& accesses = NoAccesses();
  for (bool write : {kRead, kWrite}) {
    const uint64_t stride = uint64_t{write ? lists.targetStride : lists.sourceStride} * kBlockBytes;
    for (View view : write ? lists.targets : lists.sources) {
      RequireView(call, "a block", view, Space::kUb, kBlockBytes);
      // A single repeat starts one stride on.
      if (lists.repeats == 1) view.address += stride;
      if (size == 1 && (write ? lists.targetHighHalf : lists.sourceHighHalf)) view.address += kSide;
      accesses.emplace_back(view, write, bytes, lists.repeats, stride);
    }
  }
  if (!IssueMove(call, accesses, lists.repeats * kSide * bytes)) return;

  Machine& machine = Machine::Running();
  for (uint64_t repeat = 0; repeat < lists.repeats; ++repeat) {
    uint8_t turned[kFractalBytes];
    for (uint32_t row = 0; row < kSide; ++row) {
      const uint8_t* from = machine.Data(accesses[row].view) + repeat * lists.sourceStride * kBlockBytes;
      for (uint32_t column = 0; column < bytes / size; ++column)
        std::memcpy(turned + (column * kSide + row) * size, from + column * size, size);
    }
    for (uint32_t i = 0; i < kSide; ++i)
      std::memcpy(machine.Data(accesses[kSide + i].view) + repeat * lists.targetStride * kBlockBytes,
                  turned + i * bytes, bytes);
  }
}

}  // namespace twin
