// Cast. The pairs of types and their rounding modes are those of its API page, without the types of 4 bits.
#include <algorithm>
#include <cmath>

#include "elements.h"
#include "lanes.h"

namespace twin {
namespace {

using enum DType;

// Sets of rounding modes, with a bit for each.
constexpr uint8_t kNone = 1, kRint = 2, kDirected = 0b111110, kOdd = 64, kAny = 127;

struct Pair {
  DType from, to;
  uint8_t a3, a5;
};

constexpr Pair kPairs[] = {
    {kBFloat16, kFloat, kNone, kNone},
    {kFloat, kBFloat16, kDirected, kDirected},
    {kHalf, kFloat, kNone, kNone},
    {kFloat, kHalf, kNone | kDirected | kOdd, kNone | kDirected | kOdd},
    {kFloat, kFloat, kDirected, kDirected},
    {kFloat, kInt16, kDirected, kDirected},
    {kFloat, kInt32, kDirected, kDirected},
    {kFloat, kInt64, kDirected, kDirected},
    {kFloat, kFloat8E4M3, 0, kRint},
    {kFloat, kFloat8E5M2, 0, kRint},
    {kHalf, kInt8, kNone | kDirected, kDirected},
    {kHalf, kUint8, kNone | kDirected, kDirected},
    {kHalf, kInt16, kDirected, kDirected},
    {kHalf, kInt32, kDirected, kDirected},
    {kHalf, kBFloat16, 0, kDirected},
    {kBFloat16, kHalf, 0, kDirected},
    {kBFloat16, kInt32, kDirected, kDirected},
    {kFloat8E4M3, kFloat, 0, kNone},
    {kFloat8E5M2, kFloat, 0, kNone},
    {kInt8, kHalf, kNone, kNone},
    {kInt8, kInt16, 0, kNone},
    {kInt8, kInt32, 0, kNone},
    {kUint8, kHalf, kNone, kNone},
    {kUint8, kUint16, 0, kNone},
    {kUint8, kUint32, 0, kNone},
    {kInt16, kHalf, kNone | kDirected, kDirected},
    {kInt16, kFloat, kNone, kNone},
    {kInt16, kUint8, 0, kNone},
    {kInt16, kInt32, 0, kNone},
    {kInt16, kUint32, 0, kNone},
    {kUint16, kUint8, 0, kNone},
    {kUint16, kUint32, 0, kNone},
    {kInt32, kFloat, kNone | kDirected, kDirected},
    {kInt32, kHalf, kAny, kAny},
    {kInt32, kUint8, 0, kNone},
    {kInt32, kInt16, kNone, kNone},
    {kInt32, kUint16, 0, kNone},
    {kInt32, kInt64, kNone, kNone},
    {kUint32, kUint8, 0, kNone},
    {kUint32, kInt16, 0, kNone},
    {kUint32, kUint16, 0, kNone},
    {kInt64, kInt32, kNone, kNone},
    {kInt64, kFloat, kDirected, kDirected},
};

void CheckCast(const Call& call, Rounding rounding, DType to, DType from) {
  const auto allows = [&](const Pair& pair) {
    return pair.from == from && pair.to == to &&
           (OnA5() ? pair.a5 : pair.a3) >> static_cast<int>(rounding) & 1;
  };
  if (rounding > Rounding::kOdd || std::ranges::none_of(kPairs, allows))
    Refuse(call, "dtype: no cast from %s to %s in this rounding mode runs here", NameOf(from), NameOf(to));
  if (from == kInt32 && to == kHalf && !CurrentModes().castScale)
    Refuse(call, "wrong mode: a cast from int32_t to half needs SetDeqScale first");
}

// Whether the host's own conversions give the result, by way of a float.
bool IsPlain(Rounding rounding, DType to, DType from) {
  const bool fromFloats = from == kFloat || from == kHalf || from == kBFloat16;
  const bool toFloats = to == kFloat || to == kHalf || to == kBFloat16;
  return rounding <= Rounding::kRint && to != from &&
         (fromFloats ? toFloats || SizeOf(to) == 1 : from == kInt32 && (to == kFloat || to == kUint8));
}

// Integers saturate, and NaN becomes 0.
uint8_t ToByte(DType type, float x) {
  if (type == kFloat8E4M3) return Float8E4M3(x).bits;
  if (type == kFloat8E5M2) return Float8E5M2(x).bits;
  const float least = type == kInt8 ? -128 : 0;
  return x == x ? static_cast<int32_t>(std::rint(std::clamp(x, least, least + 255))) : 0;
}

void CastPlainly(const Lanes& lanes, const Operand& target, const Operand& source) {
  uint8_t *to = Machine::Running().Data(target.view), *from = Machine::Running().Data(source.view);
  float values[kMaxLanes] = {};
  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    WithType(source.view.type, [&]<typename T>(T) { lanes.Gather<T>(values, from, source, repeat); });
    if (SizeOf(target.view.type) == 1) {
      uint8_t bytes[kMaxLanes];
      for (uint32_t i = 0; i < lanes.width; ++i) bytes[i] = ToByte(target.view.type, values[i]);
      lanes.Scatter<uint8_t>(to, bytes, target, repeat);
    } else {
      WithType(target.view.type, [&]<typename T>(T) { lanes.Scatter<T>(to, values, target, repeat); });
    }
  }
}

void CastExactly(const Lanes& lanes, Rounding rounding, const Operand& target, const Operand& source) {
  const DType to = target.view.type, from = source.view.type;
  const bool scales = from == kInt32 && to == kHalf;
  Exact values[kMaxLanes];
  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    lanes.ForEach(repeat, [&](uint32_t i) { values[i] = Load(from, ElementOf(source, repeat, i)); });
    lanes.ForEach(repeat, [&](uint32_t i) {
      if (scales) values[i] *= *CurrentModes().castScale;
      if (to == from) values[i] = RoundToInteger(values[i], rounding);
      Store(to, ElementOf(target, repeat, i), values[i], scales ? Rounding::kRint : rounding);
    });
  }
}

}  // namespace

void Convert(const Call& call, Rounding rounding, const Extent& extent, const Operand& target,
             const Operand& source) {
  CheckCast(call, rounding, target.view.type, source.view.type);
  const Lanes lanes(call, extent, std::max(SizeOf(target.view.type), SizeOf(source.view.type)));
  if (lanes.Empty()) return;
  const Operand operands[] = {lanes.Place("dst", target), lanes.Place("src", source)};
  RequireStrides(call, operands, UINT16_MAX, UINT8_MAX);
  lanes.CheckOverlap(operands[0], operands[1], false);
  std::vector<Access>& accesses = NoAccesses();
  lanes.AddAccesses(accesses, operands[1], kRead);
  lanes.AddAccesses(accesses, operands[0], kWrite);
  if (!Machine::Running().Issue({call, Pipe::kV, accesses, lanes.repeats, operands, lanes.Reach(0)})) return;
  IsPlain(rounding, target.view.type, source.view.type)
      ? CastPlainly(lanes, operands[0], operands[1])
      : CastExactly(lanes, rounding, operands[0], operands[1]);
}

}  // namespace twin
