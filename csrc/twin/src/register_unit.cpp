// Arithmetic on A5's registers, in lanes of 32 bits or of halves.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "elements.h"
#include "tree.h"

namespace twin {
namespace {

using enum DType;

constexpr uint32_t kLanes = kRepeatBytes / sizeof(float);

template <typename T>
using Values = std::array<T, kRepeatBytes / sizeof(T)>;

template <typename T>
Values<T> Read(const Register& source) {
  Values<T> values;
  std::memcpy(values.data(), source.bytes, kRepeatBytes);
  return values;
}

bool Has(const Mask& mask, uint32_t lane, uint32_t size = 4) {
  return mask.bits[lane * size / 64] >> lane * size % 64 & 1;
}

// The target may be a source of `lane`, whose type is that of the lanes. Those outside the mask become zero.
template <typename Lane>
void Write(Register& target, const Mask* mask, Lane lane) {
  using T = decltype(lane(0));
  Values<T> values;
  for (uint32_t i = 0; i < values.size(); ++i) values[i] = lane(i);
  constexpr uint64_t kAll = UINT64_MAX / ((1 << sizeof(T)) - 1);
  if (mask && (mask->bits[0] & mask->bits[1] & mask->bits[2] & mask->bits[3] & kAll) != kAll) {
    for (uint32_t i = 0; i < values.size(); ++i) values[i] = Has(*mask, i, sizeof(T)) ? values[i] : T(0);
  }
  std::memcpy(target.bytes, values.data(), kRepeatBytes);
}

// The same for lanes of any type, which may be the low ends of wider ones.
template <typename Lane>
void WriteExactly(Register& target, const Mask* mask, DType type, uint32_t laneBytes, Rounding rounding,
                  Lane lane) {
  uint8_t bytes[kRepeatBytes] = {};
  for (uint32_t i = 0; i < kRepeatBytes / laneBytes; ++i) {
    if (!mask || Has(*mask, i, laneBytes)) Store(type, bytes + i * laneBytes, lane(i), rounding);
  }
  std::memcpy(target.bytes, bytes, kRepeatBytes);
}

// Records an instruction that writes `registers` registers, and returns where they come from.
template <typename... Operands>
Origin Record(const Call& call, DType type, uint8_t registers, const Operands*... operands) {
  Function& function = Function::Running(call);
  return function.Append({call,
                          RegisterStep::kCompute,
                          type,
                          registers,
                          {(operands ? function.Source(call, operands->origin) : 0)...}});
}

bool Computes() { return Machine::Running().Computes(); }

// Exp and Div take subnormal numbers for zero, and give none.
float Flush(float x) { return std::abs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; }

// A double holds the product exactly, so this rounds as a fused multiply-add does, but for the rarest ties.
float Fused(double a, double b, double c) { return a * b + c; }

template <typename T>
void Apply(VectorOp op, Register& target, const Register* first, const Register* second, T scalar,
           const Mask* mask) {
  const Values<T> a = first ? Read<T>(*first) : Values<T>();
  Values<T> b;
  second ? void(b = Read<T>(*second)) : b.fill(scalar);
  const T* y = reinterpret_cast<const T*>(target.bytes);
  // Integers wrap.
  using Ring = std::conditional_t<std::is_integral_v<T>, uint32_t, float>;
  const auto each = [&](auto lane) {
    Write(target, mask, [&](uint32_t i) { return static_cast<T>(lane(i)); });
  };
  switch (op) {
    case VectorOp::kAdd:
      return each([&](uint32_t i) { return Ring(a[i]) + Ring(b[i]); });
    case VectorOp::kSub:
      return each([&](uint32_t i) { return Ring(a[i]) - Ring(b[i]); });
    case VectorOp::kMul:
      return each([&](uint32_t i) { return Ring(a[i]) * Ring(b[i]); });
    case VectorOp::kMax:
    case VectorOp::kRelu:
      return each([&](uint32_t i) { return Larger(a[i], b[i]); });
    case VectorOp::kMin:
      return each([&](uint32_t i) { return Smaller(a[i], b[i]); });
    case VectorOp::kFill:
      return each([&](uint32_t i) { return first ? a[0] : b[i]; });
    default:
      break;
  }
  if constexpr (std::is_integral_v<T>) {
    each([&](uint32_t i) { return op == VectorOp::kOr ? a[i] | b[i] : a[i] >> std::min(b[i], 31); });
  } else if (op == VectorOp::kAbs) {
    each([&](uint32_t i) { return std::abs(float{a[i]}); });
  } else if (op == VectorOp::kDiv) {
    each([&](uint32_t i) { return Flush(Flush(a[i]) / Flush(b[i])); });
  } else if (op == VectorOp::kExp) {
    each([&](uint32_t i) { return Flush(std::exp(a[i] - b[i])); });
  } else if (op == VectorOp::kLn) {
    each([&](uint32_t i) { return std::log(Flush(a[i])); });
  } else if (op == VectorOp::kSqrt) {
    each([&](uint32_t i) { return std::sqrt(Flush(a[i])); });
  } else if (op == VectorOp::kMulAddDst) {
    each([&](uint32_t i) { return Fused(a[i], b[i], y[i]); });
  } else {
    each([&](uint32_t i) { return Fused(y[i], a[i], b[i]); });
  }
}

// Casts to integers and to float8 run only with SAT, and the others only without it.
bool CanCast(DType to, DType from, Rounding rounding, bool saturates) {
  const bool narrow = from == kHalf || from == kBFloat16;
  const bool directed = rounding >= Rounding::kRint && rounding <= Rounding::kTrunc;
  if (to == kFloat)
    return !saturates &&
           (from == kInt32 ? directed : (narrow || from == kInt16) && rounding == Rounding::kNone);
  if (to == kInt32) return (narrow || from == kFloat) && directed && saturates == (from != kHalf);
  if (from != kFloat) return false;
  if (to == kFloat8E4M3 || to == kFloat8E5M2) return saturates && rounding == Rounding::kRint;
  if (to == kInt16) return saturates && directed;
  return !saturates && (to == kHalf ? directed || rounding == Rounding::kOdd : to == kBFloat16 && directed);
}

// A cast that saturates also turns NaN into zero.
template <typename Float8>
uint32_t Saturated(float x, float largest) {
  return x == x ? Float8(std::clamp(x, -largest, largest)).bits : 0;
}

}  // namespace

void Elementwise(const Call& call, VectorOp op, DType type, Register& target, const Register* a,
                 const Register* b, double scalar, const Mask* mask) {
  using enum VectorOp;
  if (op == kShiftRight || op == kOr) {
    RequireType(call, type, {kInt32});
    RequireRange(call, "scalarValue", scalar, 0, INT16_MAX);
  } else if (op == kAdd || op == kSub || op == kMul || op == kMax || op == kMin || op == kFill ||
             op == kRelu) {
    RequireType(call, type, {kHalf, kFloat, kInt32});
  } else {
    // ExpSub of halves gives floats.
    op == kExp&& b ? RequireType(call, type, {kFloat}) : RequireType(call, type, {kHalf, kFloat});
  }
  const bool readsTarget = op == kMulAddDst || op == kFusedMulAdd;
  target.origin = Record(call, type, 1, a, b, readsTarget ? &target : nullptr, mask);
  if (!Computes()) return;
  if (type == kHalf) return Apply<Half>(op, target, a, b, scalar, mask);
  type == kFloat ? Apply<float>(op, target, a, b, scalar, mask)
                 : Apply<int32_t>(op, target, a, b, scalar, mask);
}

void Compare(const Call& call, Comparison comparison, DType type, Mask& target, const Register& a,
             const Register* b, double scalar, const Mask& mask) {
  RequireType(call, type, {kHalf, kFloat, kInt32});
  // Without values, every lane passes.
  Mask result = mask;
  result.origin = Record(call, type, 0, &a, b, &mask);
  if (Computes()) {
    const uint32_t size = SizeOf(type);
    const Exact second = Rounded(type, scalar);
    std::ranges::fill(result.bits, 0);
    for (uint32_t at = 0; at < kRepeatBytes; at += size) {
      const bool holds = Has(mask, at, 1) &&
                         Holds(comparison, Load(type, a.bytes + at), b ? Load(type, b->bytes + at) : second);
      result.bits[at / 64] |= uint64_t{holds} << at % 64;
    }
  }
  target = result;
}

void Select(const Call& call, DType type, Register& target, const Register& a, const Register& b,
            const Mask& mask) {
  RequireType(call, type, {kHalf, kFloat, kInt32});
  target.origin = Record(call, type, 1, &a, &b, &mask);
  if (!Computes()) return;
  const auto select = [&]<typename T>(T) {
    const Values<T> chosen = Read<T>(a), other = Read<T>(b);
    Write(target, nullptr, [&](uint32_t i) { return Has(mask, i, sizeof(T)) ? chosen[i] : other[i]; });
  };
  type == kHalf ? select(uint16_t()) : select(uint32_t());
}

void Convert(const Call& call, Rounding rounding, bool saturates, DType to, DType from, Register& target,
             const Register& source, const Mask& mask, bool high) {
  if (!CanCast(to, from, rounding, saturates))
    Refuse(call, "dtype: no cast from %s to %s with this trait runs here", NameOf(from), NameOf(to));
  // The core's own mode saturates integers too.
  if (saturates && !IsInteger(to) && !Machine::Running().Current().letCastsSaturate)
    Refuse(call, "wrong mode: SatMode counts only after SetCtrlSpr<60, 60>(0)");
  target.origin = Record(call, to == kFloat ? from : to, 1, &source, &mask);
  if (!Computes()) return;

  const Values<int32_t> bits = Read<int32_t>(source);
  if (from == kBFloat16 && to == kFloat) {
    Write(target, &mask, [&](uint32_t i) { return bits[i] << 16; });
  } else if (from == kInt32 && rounding == Rounding::kRint) {
    Write(target, &mask, [&](uint32_t i) { return static_cast<float>(bits[i]); });
  } else if (to == kFloat8E4M3) {
    Write(target, &mask, [&](uint32_t i) { return Saturated<Float8E4M3>(BitCast<float>(bits[i]), 448); });
  } else if (to == kFloat8E5M2) {
    Write(target, &mask, [&](uint32_t i) { return Saturated<Float8E5M2>(BitCast<float>(bits[i]), 57344); });
  } else {
    WriteExactly(target, &mask, to, 4, rounding,
                 [&](uint32_t i) { return Load(from, source.bytes + 4 * i); });
  }
  if (!high) return;
  const Values<uint32_t> low = Read<uint32_t>(target);
  Write(target, nullptr, [&](uint32_t i) { return low[i] << 16; });
}

void Truncate(const Call& call, Rounding rounding, DType type, Register& target, const Register& source,
              const Mask& mask) {
  RequireType(call, type, {kHalf, kBFloat16, kFloat});
  target.origin = Record(call, type, 1, &source, &mask);
  if (!Computes()) return;
  const uint32_t size = SizeOf(type);
  WriteExactly(target, &mask, type, size, rounding,
               [&](uint32_t i) { return RoundToInteger(Load(type, source.bytes + i * size), rounding); });
}

void Enumerate(const Call& call, DType type, Register& target, double first, bool down) {
  RequireType(call, type, {kHalf, kFloat, kInt32});
  target.origin = Record(call, type, 1);
  if (!Computes()) return;
  const auto step = [&](uint32_t i) { return down ? kRepeatBytes / SizeOf(type) - 1 - i : i; };
  if (type == kInt32)
    return Write(target, nullptr,
                 [&](uint32_t i) { return static_cast<uint32_t>(static_cast<int64_t>(first)) + step(i); });
  WriteExactly(target, nullptr, type, SizeOf(type), Rounding::kRint,
               [&](uint32_t i) { return Rounded(type, first) + step(i); });
}

void Reduce(const Call& call, VectorOp op, Group group, DType type, Register& target, const Register& source,
            const Mask& mask) {
  RequireType(call, type, {kHalf, kFloat});
  target.origin = Record(call, type, 1, &source, &mask);
  if (!Computes()) return;
  const auto reduce = [&]<typename T>(T) {
    const Values<T> given = Read<T>(source);
    const uint32_t groups = group == Group::kRepeat ? 1 : group == Group::kBlock ? 8 : given.size() / 2;
    float values[kMaxLanes];
    for (uint32_t i = 0; i < given.size(); ++i)
      values[i] = Has(mask, i, sizeof(T)) ? float{given[i]} : Neutral(op);
    Fold(op, type, values, given.size(), groups);
    // No page says what follows the results of blocks, so it is NaN.
    Write(target, nullptr, [&](uint32_t i) {
      return T(i < groups ? values[i] : group == Group::kBlock ? NAN : 0);
    });
    if (group != Group::kRepeat || op == VectorOp::kAdd) return;
    for (uint32_t i = given.size(); i-- > 0;) {
      if (Has(mask, i, sizeof(T)) && Same(given[i], values[0]))
        std::memcpy(target.bytes + sizeof(T), &i, sizeof(T));
    }
  };
  type == kHalf ? reduce(Half()) : reduce(float());
}

void Shuffle(const Call& call, bool interleaves, DType type, Register& first, Register& second,
             const Register& a, const Register& b) {
  RequireType(call, type, {kFloat, kInt32});
  if (&first == &second) Refuse(call, "overlap: the two targets are one register");
  first.origin = second.origin = Record(call, type, 2, &a, &b);
  if (!Computes()) return;
  const Values<uint32_t> sources[] = {Read<uint32_t>(a), Read<uint32_t>(b)};
  for (uint32_t side : {0, 1}) {
    Write(side ? second : first, nullptr, [&](uint32_t i) {
      return interleaves ? sources[i % 2][(side * kLanes + i) / 2]
                         : sources[2 * i / kLanes][2 * i % kLanes + side];
    });
  }
}

}  // namespace twin
