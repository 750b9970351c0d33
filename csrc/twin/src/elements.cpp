#include "elements.h"

#include <algorithm>
#include <cmath>

namespace twin {
namespace {

using enum DType;

bool IsSigned(DType type) { return type == kInt8 || type == kInt16 || type == kInt32 || type == kInt64; }

template <typename T>
T Read(const uint8_t* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <typename T>
void Write(uint8_t* element, T value) {
  std::memcpy(element, &value, sizeof(T));
}

float FromE4M3(uint8_t bits) {
  // In a half, the same fields stand for 2^-8 times the value.
  return (bits & 0x7F) == 0x7F ? NAN
                               : BitCast<Half>(uint16_t((bits & 0x80) << 8 | (bits & 0x7F) << 7)) * 256.0f;
}

// To a value that the type holds, or past its largest.
float RoundToFloat(DType type, Exact value, Rounding rounding) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int fraction = type == kFloat ? 23 : type == kHalf ? 10 : 7, mostExponent = type == kHalf ? 15 : 127;
  const Exact unit = std::ldexp(Exact{1}, std::max(std::ilogb(value), 1 - mostExponent) - fraction);
  const Exact rounded = RoundToInteger(value / unit, rounding) * unit;
  const Exact largest = std::ldexp(2 - std::ldexp(Exact{1}, -fraction), mostExponent);
  if (std::abs(rounded) <= largest) return rounded;
  const bool inwards = rounding == Rounding::kTrunc || rounding == Rounding::kOdd ||
                       rounding == (value > 0 ? Rounding::kFloor : Rounding::kCeil);
  return std::copysign(inwards ? largest : INFINITY, value);
}

}  // namespace

Exact RoundToInteger(Exact value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kFloor:
      return std::floor(value);
    case Rounding::kCeil:
      return std::ceil(value);
    case Rounding::kRound:
      return std::round(value);
    case Rounding::kTrunc:
      return std::trunc(value);
    case Rounding::kOdd:
      return std::fmod(std::floor(value), 2) ? std::floor(value) : std::ceil(value);
    default:
      return std::rint(value);
  }
}

Exact Load(DType type, const uint8_t* element) {
  if (type == kFloat) return Read<float>(element);
  if (type == kHalf) return static_cast<float>(Read<Half>(element));
  if (type == kBFloat16) return static_cast<float>(Read<BFloat16>(element));
  if (type == kFloat8E5M2) return static_cast<float>(BitCast<Half>(uint16_t(*element << 8)));
  if (type == kFloat8E4M3) return FromE4M3(*element);
  uint64_t bits = 0;
  std::memcpy(&bits, element, SizeOf(type));
  const int unused = 64 - 8 * SizeOf(type);
  return IsSigned(type) ? Exact(static_cast<int64_t>(bits << unused) >> unused) : Exact(bits);
}

void Store(DType type, uint8_t* element, Exact value, Rounding rounding) {
  if (type == kFloat) return Write(element, RoundToFloat(type, value, rounding));
  if (type == kHalf) return Write(element, Half(RoundToFloat(type, value, rounding)));
  if (type == kBFloat16) return Write(element, BFloat16(RoundToFloat(type, value, rounding)));
  if (type == kFloat8E4M3) return Write(element, Float8E4M3(value));
  if (type == kFloat8E5M2) return Write(element, Float8E5M2(value));
  const Exact values = std::ldexp(Exact{1}, 8 * SizeOf(type)), least = IsSigned(type) ? -values / 2 : 0;
  value = value == value ? std::clamp(RoundToInteger(value, rounding), least, least + values - 1) : 0;
  const uint64_t bits =
      value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value)) : static_cast<uint64_t>(value);
  std::memcpy(element, &bits, SizeOf(type));
}

Exact Rounded(DType type, Exact value) {
  uint8_t element[8];
  Store(type, element, value);
  return Load(type, element);
}

bool Holds(Comparison comparison, Exact a, Exact b) {
  const bool answers[] = {(a < b), (a > b), a == b, a <= b, a >= b, a != b};
  return answers[static_cast<int>(comparison)];
}

}  // namespace twin
