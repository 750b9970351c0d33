// The vector unit. Floating-point lanes compute in float32 and round once, to the operand's type.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "elements.h"
#include "lanes.h"

namespace twin {
namespace {

using enum DType;

template <typename T>
using LaneOf = std::conditional_t<std::is_integral_v<T>, int64_t, float>;

void CheckType(const Call& call, VectorOp op, DType type) {
  using enum VectorOp;
  if (op == kFill || op == kCopy) return RequireWord(call, type);
  const bool bitwise = op == kAnd || op == kOr || op == kNot;
  if (bitwise && !OnA5()) return RequireType(call, type, {kInt16, kUint16});
  if (bitwise || op == kShiftRight || op == kShiftLeft)
    return RequireType(call, type, {kInt16, kUint16, kInt32, kUint32});
  if (op == kRelu) return RequireType(call, type, {kHalf, kFloat, kInt32});
  if (op == kAddRelu || op == kSubRelu) return RequireType(call, type, {kHalf, kFloat, kInt16});
  const bool basic = op == kAdd || op == kSub || op == kMul || op == kMax || op == kMin;
  if (!basic) return RequireType(call, type, {kHalf, kFloat});
  if (type == kBFloat16 && Machine::Running().launch.chip.bfloat16Arithmetic) return;
  RequireType(call, type, {kHalf, kFloat, kInt16, kInt32});
}

// The vendor says only that Rsqrt and Reciprocal miss 1e-3 in half. Nine bits of fraction do that too.
float Approximate(float x) { return BitCast<float>(BitCast<uint32_t>(x) & 0xFFFFC000); }

// `y` holds the target's old value where the operation needs it.
template <typename T, typename Lane>
void Apply(VectorOp op, Lane* __restrict y, const Lane* __restrict a, const Lane* __restrict b,
           uint32_t count) {
  const auto each = [&](auto f) {
    for (uint32_t i = 0; i < count; ++i) y[i] = f(i);
  };
  switch (op) {
    case VectorOp::kAdd:
      return each([&](auto i) { return a[i] + b[i]; });
    case VectorOp::kSub:
      return each([&](auto i) { return a[i] - b[i]; });
    case VectorOp::kMul:
      return each([&](auto i) { return a[i] * b[i]; });
    case VectorOp::kMax:
      return each([&](auto i) { return Larger(a[i], b[i]); });
    case VectorOp::kMin:
      return each([&](auto i) { return Smaller(a[i], b[i]); });
    case VectorOp::kFill:
      return each([&](auto i) { return b[i]; });
    case VectorOp::kRelu:
      return each([&](auto i) { return Larger<Lane>(a[i], 0); });
    case VectorOp::kAddRelu:
      return each([&](auto i) { return Larger<Lane>(static_cast<T>(a[i] + b[i]), 0); });
    case VectorOp::kSubRelu:
      return each([&](auto i) { return Larger<Lane>(static_cast<T>(a[i] - b[i]), 0); });
    default:
      break;
  }
  if constexpr (std::is_same_v<Lane, float>) {
    switch (op) {
      case VectorOp::kDiv:
        return each([&](auto i) { return a[i] / b[i]; });
      case VectorOp::kMulAddDst:
        return each([&](auto i) { return a[i] * b[i] + y[i]; });
      case VectorOp::kFusedMulAdd:
        return each([&](auto i) { return a[i] * y[i] + b[i]; });
      case VectorOp::kLeakyRelu:
        return each([&](auto i) { return a[i] < 0 ? a[i] * b[i] : a[i]; });
      case VectorOp::kExp:
        return each([&](auto i) { return std::exp(a[i]); });
      case VectorOp::kLn:
        return each([&](auto i) { return std::log(a[i]); });
      case VectorOp::kAbs:
        return each([&](auto i) { return std::abs(a[i]); });
      case VectorOp::kSqrt:
        return each([&](auto i) { return std::sqrt(a[i]); });
      case VectorOp::kRsqrt:
        return each([&](auto i) { return Approximate(1 / std::sqrt(a[i])); });
      case VectorOp::kReciprocal:
        return each([&](auto i) { return Approximate(1 / a[i]); });
      default:
        break;
    }
  } else {
    // A shift to the left leaves the sign where it is.
    constexpr int64_t kSign = std::is_signed_v<T> ? int64_t{1} << (8 * sizeof(T) - 1) : 0;
    switch (op) {
      case VectorOp::kShiftRight:
        return each([&](auto i) { return a[i] >> b[i]; });
      case VectorOp::kShiftLeft:
        return each([&](auto i) { return (a[i] << b[i] & ~kSign) | (a[i] & kSign); });
      case VectorOp::kAnd:
        return each([&](auto i) { return a[i] & b[i]; });
      case VectorOp::kOr:
        return each([&](auto i) { return a[i] | b[i]; });
      case VectorOp::kNot:
        return each([&](auto i) { return ~a[i]; });
      default:
        return each([&](auto i) { return a[i]; });
    }
  }
}

}  // namespace

void Elementwise(const Call& call, VectorOp op, const Extent& extent, const Operand& target, const Operand* a,
                 const Operand* b, double scalar) {
  CheckType(call, op, target.view.type);
  if (op == VectorOp::kShiftRight || op == VectorOp::kShiftLeft)
    RequireRange(call, "scalarValue", scalar, 0, 8 * SizeOf(target.view.type));
  const bool readsTarget = op == VectorOp::kMulAddDst || op == VectorOp::kFusedMulAdd;
  const Lanes lanes(call, extent, SizeOf(target.view.type));
  if (lanes.Empty()) return;
  Operand operands[3] = {lanes.Place("dst", target)};
  size_t count = 1;
  std::vector<Access>& accesses = NoAccesses();
  const bool totalsType =
      target.view.type == kHalf || target.view.type == kFloat || target.view.type == kInt32;
  for (const Operand* source : {a, b}) {
    if (!source) continue;
    const Operand& placed = operands[count++] = lanes.Place("a source", *source);
    // Some instructions may run a total through their second source.
    const bool runsTotal = !extent.independent && source == b && op <= VectorOp::kMin &&
                           op != VectorOp::kDiv && totalsType &&
                           (placed.repeatStride == 0 || operands[0].repeatStride == 0);
    lanes.CheckOverlap(operands[0], placed, runsTotal);
    lanes.AddAccesses(accesses, placed, kRead);
  }
  RequireStrides(call, {operands, count}, b ? UINT8_MAX : UINT16_MAX,
                 op == VectorOp::kCopy ? 4095 : UINT8_MAX);
  if (readsTarget) lanes.AddAccesses(accesses, operands[0], kRead);
  lanes.AddAccesses(accesses, operands[0], kWrite);
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, lanes.repeats, {operands, count}, lanes.Reach(0)})) return;

  uint8_t* data[3] = {};
  for (size_t i = 0; i < count; ++i) data[i] = machine.Data(operands[i].view);
  WithType(target.view.type, [&]<typename T>(T) {
    LaneOf<T> y[kMaxLanes], first[kMaxLanes] = {}, second[kMaxLanes];
    std::fill_n(second, lanes.width, scalar);
    for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
      if (a) lanes.Gather<T>(first, data[1], operands[1], repeat);
      if (b) lanes.Gather<T>(second, data[2], operands[2], repeat);
      if (readsTarget) lanes.Gather<T>(y, data[0], operands[0], repeat);
      Apply<T>(op, y, first, second, lanes.Reach(repeat));
      lanes.Scatter<T>(data[0], y, operands[0], repeat);
    }
  });
}

// In counter mode the mask is the length of each repeat, where for other calls it is that of all.
void CopyRepeats(const Call& call, const Extent& extent, const Operand& target, const Operand& source) {
  RequireWord(call, target.view.type);
  Operand operands[] = {target, source};
  for (Operand& operand : operands) operand.view.type = SizeOf(target.view.type) == 2 ? kUint16 : kUint32;
  if (!CurrentModes().counter)
    return Elementwise(call, VectorOp::kCopy, extent, operands[0], &operands[1], nullptr, 0);
  const Lanes row(call, extent, SizeOf(target.view.type));
  RequireRange(call, "repeatTime", extent.repeats, LeastExtent(), 255);
  RequireStrides(call, operands, UINT16_MAX, 4095);
  if (row.Empty() || extent.repeats == 0) return;
  std::vector<Access>& accesses = NoAccesses();
  AddRows(accesses, row.Place("src", source), kRead, row.Count(), extent.repeats);
  AddRows(accesses, row.Place("dst", target), kWrite, row.Count(), extent.repeats);
  if (!Machine::Running().Issue({call, Pipe::kV, accesses, row.repeats * extent.repeats, operands})) return;
  for (int64_t repeat = 0; repeat < extent.repeats; ++repeat) {
    for (uint64_t i = 0; i < row.Count(); ++i)
      std::memmove(ElementOf(target, repeat, i), ElementOf(source, repeat, i), SizeOf(target.view.type));
  }
}

// On A3 the scalar unit writes one block. Then each block, and later each repeat, is made from the one before
// it.
void Enumerate(const Call& call, const View& target, double first, int64_t count) {
  RequireType(call, target.type, {kHalf, kFloat, kInt16, kInt32});
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  RequireRange(call, "count", count, LeastExtent(), INT32_MAX);
  const int64_t size = SizeOf(target.type), block = kBlockBytes / size, width = kRepeatBytes / size;
  const auto at = [&](int64_t i) {
    return Operand{{target.space, target.type, target.address + i * size, target.begin, target.end}};
  };
  Machine& machine = Machine::Running();
  int64_t done = OnA5() ? count : std::min(count, block);
  if (OnA5()) {
    Elementwise(call, VectorOp::kFill, Extent::Count(count), at(0), nullptr, nullptr, 0);
  } else {
    for (int64_t i = 0; i < done; ++i) ScalarStore(call, at(i).view, &first);
    machine.Order(call, Pipe::kS, Pipe::kV);
  }
  for (int64_t i = 0; machine.Computes() && i < done; ++i)
    Store(target.type, machine.Data(at(i).view), first + i);
  while (done < count) {
    const int64_t step = done < width ? block : width;
    const Operand before = at(done - step);
    Elementwise(call, VectorOp::kAdd, Extent::Count(std::min(step, count - done)), at(done), &before, nullptr,
                step);
    done += step;
    if (done <= count || step == block) machine.Order(call, Pipe::kV, Pipe::kV);
  }
}

void Broadcast(const Call& call, const Operand& target, const View& source, uint32_t repeats) {
  constexpr uint32_t kBlocks = kRepeatBytes / kBlockBytes;
  RequireWord(call, source.type);
  RequireView(call, "dst", target.view, Space::kUb, kBlockBytes);
  RequireView(call, "src", source, Space::kUb, kBlockBytes);
  RequireRange(call, "repeatTime", repeats, LeastExtent(), 255);
  RequireRange(call, "dstBlkStride", target.blockStride, 1, UINT16_MAX);
  RequireRange(call, "dstRepStride", target.repeatStride, 0, UINT16_MAX);
  CurrentModes().mask = Modes().mask;
  if (repeats == 0) return;
  const uint32_t size = SizeOf(source.type);
  const Access accesses[] = {{source, kRead, uint64_t{repeats} * kBlocks * size},
                             {target.view, kWrite, kBlockBytes, kBlocks, target.blockStride * kBlockBytes,
                              repeats, target.repeatStride * kBlockBytes}};
  if (source.address < accesses[1].End() && target.view.address < accesses[0].End()) {
    Refuse(call, "overlap: the source and the target share memory");
  }
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, repeats, {&target, 1}})) return;

  const uint8_t* from = machine.Data(source);
  uint8_t* to = machine.Data(target.view);
  WithType(source.type, [&]<typename T>(T) {
    for (uint32_t i = 0; i < repeats * kBlocks; ++i) {
      uint8_t* block =
          to + (i / kBlocks * target.repeatStride + i % kBlocks * target.blockStride) * kBlockBytes;
      std::fill_n(reinterpret_cast<T*>(block), kBlockBytes / sizeof(T), reinterpret_cast<const T*>(from)[i]);
    }
  });
}

}  // namespace twin
