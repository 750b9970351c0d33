// The device's element types, and its rounding: to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace twin {

template <typename To, typename From>
inline To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

#ifdef TWIN_DEVICE_CPP
// Built into the language, as on the device. A struct could not be read or written through a __gm__ pointer.
using BFloat16 = __bf16;
using Half = _Float16;
#else
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  BFloat16(float value) {
    const uint32_t x = BitCast<uint32_t>(value);
    bits = value != value ? 0x7FFF : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
  }
  operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  Half(float value) {
    const uint32_t sign = BitCast<uint32_t>(value) >> 16 & 0x8000;
    const uint32_t x = BitCast<uint32_t>(value) & 0x7FFFFFFF;
    if (x >= 0x47800000) {
      bits = sign | (x > 0x7F800000 ? 0x7FFF : 0x7C00);
    } else if (x < 0x38800000) {
      // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
      bits = sign | (BitCast<uint32_t>(BitCast<float>(x) + 0.5f) - 0x3F000000);
    } else {
      bits = sign | (x - 0x38000000 + 0xFFF + (x >> 13 & 1)) >> 13;
    }
  }
  operator float() const {
    const uint32_t shifted = uint32_t{bits & 0x7FFFu} << 13;
    const bool special = (bits & 0x7C00) == 0x7C00;
    const float size = special ? BitCast<float>(shifted | 0x7F800000) : BitCast<float>(shifted) * 0x1p112f;
    return bits & 0x8000 ? -size : size;
  }
};
#endif

// Never saturates, as a mode bit may have it: too large a value is infinite, or NaN where there is no
// infinity.
template <int Fraction>
struct Float8 {
  uint8_t bits;

  Float8() = default;
  explicit Float8(float value) {
    constexpr uint32_t kDropped = 23 - Fraction, kBias = (1 << (6 - Fraction)) - 1;
    constexpr uint32_t kOverflow = Fraction == 3 ? 0x7F : 0x7C;
    const uint32_t x = BitCast<uint32_t>(value) & 0x7FFFFFFF;
    uint32_t size;
    if (x < (128 - kBias) << 23) {
      // The last place of this number is that of a subnormal, so the addition does the rounding.
      constexpr uint32_t kRounder = (128 - kBias + kDropped) << 23;
      size = BitCast<uint32_t>(BitCast<float>(x) + BitCast<float>(kRounder)) - kRounder;
    } else {
      size = (x - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (x >> kDropped & 1)) >> kDropped;
    }
    bits = (BitCast<uint32_t>(value) >> 24 & 0x80) | (value != value     ? 0x7F
                                                      : size < kOverflow ? size
                                                                         : kOverflow);
  }
};
using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

// A tensor of these holds two in each byte, the first in the low bits. SizeOf counts such a pair.
struct Int4 {
  uint8_t bits;
};

enum class DType : uint8_t {
  kInt4,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kHalf,
  kBFloat16,
  kInt32,
  kUint32,
  kFloat,
  kInt64,
  kUint64
};

constexpr uint32_t SizeOf(DType type) {
  return type <= DType::kUint8 ? 1 : type <= DType::kBFloat16 ? 2 : type <= DType::kFloat ? 4 : 8;
}

constexpr const char* NameOf(DType type) {
  constexpr const char* kNames[] = {"int4b_t",  "fp8_e4m3fn_t", "fp8_e5m2_t", "int8_t",     "uint8_t",
                                    "int16_t",  "uint16_t",     "half",       "bfloat16_t", "int32_t",
                                    "uint32_t", "float",        "int64_t",    "uint64_t"};
  return kNames[static_cast<int>(type)];
}

template <typename T>
constexpr DType TypeOf() {
  if constexpr (std::is_same_v<T, Half>) {
    return DType::kHalf;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return DType::kBFloat16;
  } else if constexpr (std::is_same_v<T, Float8E4M3>) {
    return DType::kFloat8E4M3;
  } else if constexpr (std::is_same_v<T, Float8E5M2>) {
    return DType::kFloat8E5M2;
  } else if constexpr (std::is_same_v<T, Int4>) {
    return DType::kInt4;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat;
  } else {
    static_assert(std::is_integral_v<T>, "the twin has no such element type");
    constexpr DType kSigned[] = {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64};
    return static_cast<DType>(static_cast<int>(kSigned[__builtin_ctz(sizeof(T))]) + std::is_unsigned_v<T>);
  }
}

}  // namespace twin
