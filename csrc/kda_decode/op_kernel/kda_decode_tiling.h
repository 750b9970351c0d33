#pragma once

#include "common/kda_arguments.h"

namespace k3 {

// The UB has room for the tokens, and for the records, of half a sequence: a token and fifteen drafts.
constexpr uint32_t kDecodeTaskTokens = 8;
constexpr uint32_t kDecodeMaxTokens = 2 * kDecodeTaskTokens;
// With more steps than a task has tokens, the workspace holds a float32 state for each core.
constexpr uint32_t kDecodeCarryBytes = kKeyDim * kKeyDim * sizeof(float);

struct KdaDecodeTiling {
  // Its q, k and v are the three parts of the packed projection.
  KdaArguments kda;
  TokenLayout outputGate;
  PoolArguments convState;
  // The rows of a head are the keys, the updates u and the decays, `steps` tokens of each.
  PoolArguments records;
  int32_t steps;  // the most tokens in a sequence
  int32_t replay;
  int32_t slotColumns;  // in replay form, the last one is the records'
  int32_t hasAccepted;
  float normEpsilon;
};

}  // namespace k3
