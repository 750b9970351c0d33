#pragma once

#include "common/kda_arguments.h"

namespace k3 {

// A token and fifteen drafts.
constexpr uint32_t kDecodeMaxTokens = 16;

// All that a cube core reads of the tiling. It is under 64 bytes, since the cores queue for each such line.
struct DecodeBatch {
  // Of the pool of states, as in PoolArguments.
  int64_t slotStride, headStride, rowStride;
  int32_t slots, nullSlot;
  int32_t recordSlots;  // 0 with a slot for each token
  int32_t sequences, tokens;
  int16_t heads;
  int16_t elementBytes;
  int16_t steps;        // the most tokens in a sequence
  int16_t slotColumns;  // in replay form, the last one is the records'
  int16_t hasAccepted;
  // Whether the cube cannot read the states where they lie, so that they pass through the workspace.
  int16_t staged;
  // 0, or for a commit without tokens, how many layers have their pools at the given offsets.
  int16_t layers;
};
static_assert(sizeof(DecodeBatch) <= 64);

struct KdaDecodeTiling {
  DecodeBatch batch;
  // Its q, k and v are the three parts of the packed projection.
  KdaArguments kda;
  TokenLayout outputGate;
  PoolArguments convState;
  // The rows of a head are the keys, the updates u and the decays, `steps` tokens of each.
  PoolArguments records;
  float normEpsilon;
};

// Where replay runs on the cube, each vector core has such a part of the workspace. These are offsets in
// floats.
struct ReplayMessage {
  // A fractal of float32 is 8 deep, so the records go to the cube in groups of 8: K^T, and then U^T.
  static constexpr uint32_t kGroupRecords = 8, kGroupFloats = 2 * kGroupRecords * kKeyDim;

  static constexpr uint32_t kDiagonal = 0;
  static constexpr uint32_t kGroups = kDiagonal + 16 * kKeyDim;
  static constexpr uint32_t kRows = kGroups + kDecodeMaxTokens / kGroupRecords * kGroupFloats;
  static constexpr uint32_t kProducts = kRows + 2 * kDecodeMaxTokens * kKeyDim;
  static constexpr uint32_t kState = kProducts + 2 * kDecodeMaxTokens * kKeyDim;
  static constexpr uint32_t kStagedEnd = kState + kKeyDim * kKeyDim;
};

}  // namespace k3
