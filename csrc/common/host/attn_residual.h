// Host code of the operators that compute the attention residual.
#pragma once

#include "common/attn_residual_arguments.h"
#include "common/host/operands.h"

namespace k3 {

// Fills in the sizes, and leaves the options off.
inline bool ReadResidualSizes(ResidualArguments& a, int64_t tokens, int64_t width, int64_t bankEntries,
                              int64_t blocks) {
  // A core counts the rows that it reads in 32 bits.
  constexpr int64_t kMaxTokens = 1 << 24;
  K3_REQUIRE(tokens <= kMaxTokens, "sizes: got T = %ld, expected up to %ld", tokens, kMaxTokens);
  K3_REQUIRE(width % a.kWidthUnit == 0 && width <= a.kMaxWidth,
             "sizes: got D = %ld, expected a multiple of %u up to %u", width, a.kWidthUnit, a.kMaxWidth);
  K3_REQUIRE(blocks >= 0 && blocks <= bankEntries && bankEntries < a.kMaxEntries,
             "blocks: got %ld of %ld entries, expected some of up to %u", blocks, bankEntries,
             a.kMaxEntries - 1);
  a = {};
  a.tokens = tokens;
  a.width = width;
  a.bankEntries = bankEntries;
  a.blocks = blocks;
  a.writeIndex = -1;
  return true;
}

inline bool HasElements(const char* name, const gert::StorageShape* shape, int64_t expected) {
  const int64_t got = shape == nullptr ? 0 : shape->GetStorageShape().GetShapeSize();
  K3_REQUIRE(got == expected, "%s: got %ld elements, expected %ld", name, got, expected);
  return true;
}

}  // namespace k3
