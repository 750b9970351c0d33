// KdaDecode: a KDA layer's decode step from its packed projection to its gated norm, in one launch.
//
// A task is one head of one sequence, with up to 16 tokens. Its state S [V, K] has one of two forms.
//
// With a slot for each token (recurrence.h), S takes the tokens one by one, and is stored after each:
//
//   S *= decay;  u = beta (v - S k);  S += u k^T;  o = S q
//
// In replay form, the tokens leave their (k, u, decay) as records, and S takes the accepted ones in the next
// step. So it is stored once, and with k and q decayed from the first token, all tokens meet it at once:
//
//   S = S * decay + the sum of u k^T over the accepted records
//   u[j] = beta[j] (v[j] - k[j] S^T - sum over i < j of Akk[j, i] u[i])
//   o[j] = q[j] S^T + sum over i <= j of Aqk[j, i] u[i]
//
// Here the products with S take the time. A5 does them in its registers (replay_registers.h), and A3 on its
// cube (replay_cube.h). All arithmetic is in float32, and nothing divides by a decay.
//
// The next task's tokens and state load while this one computes.
//
// UB, in KiB: the form's own 96 (A3) or 160 (A5), out 4, k, q and v 24, decays 8, scratch 18 (A3), tokens
// in 30.
#pragma once

#include "recurrence.h"

namespace k3 {
namespace decode {

// For a caller that has nothing to wait for.
struct TokensAreThere {
  __aicore__ inline void operator()() const {}
};
template <typename AwaitTokens>
constexpr bool kTokensAreLate = true;
template <>
inline constexpr bool kTokensAreLate<TokensAreThere> = false;

// All that one vector core does. It takes the whole UB and all events, and leaves the events free. Its last
// stores may be in flight when it returns. `awaitTokens()` runs once, before any token is read (see kFreeUb).
template <typename Form, typename AwaitTokens>
__aicore__ inline void RunForm(const Addresses& at, const KdaDecodeTiling& tiling, const Share& share,
                               AwaitTokens awaitTokens) {
  const TokenTensor out(at.kda.out, tiling.kda.out);
  OutputQueue outQueue;
  Tasks tasks(at, tiling.batch, Form::TurnOf(share));
  Form form(at, tiling, share, tasks);

  // The tokens are needed first, so the state loads before them only if they are late.
  Task next = tasks.Next(outQueue, out);
  if constexpr (kTokensAreLate<AwaitTokens>) form.Prefetch(next);
  awaitTokens();
  TokenStage tokens(at, tiling);
  tokens.Prefetch(next);
  if constexpr (!kTokensAreLate<AwaitTokens>) form.Prefetch(next);

  for (int64_t round = 0; round < tasks.Rounds(); ++round) {
    const Task task = next;
    const bool hasTokens = task.live && task.tokens.count > 0;
    // 1. q, k, v = SiLU(conv(qkv)), with q and k normalised;  decay = exp(gate);  beta = sigmoid(beta)
    tokens.Prepare(task);
    if (hasTokens) tokens.RequestOutputGates(task);
    next = tasks.Next(outQueue, out);
    tokens.Prefetch(next);
    // 2. The delta rule
    const Outputs o = form.Run(task, next, tokens);
    // 3. out = RMSNorm(o) * weight * sigmoid(output gate)
    if (!hasTokens) continue;
    tokens.GatedRmsNorm(outQueue.Acquire<uint8_t>(), o, task.tokens.count);
    outQueue.Send(out.Rows(task.tokens, kKeyDim));
  }
}

// The same with a slot for each token, for other kernels.
template <typename AwaitTokens>
__aicore__ inline void RunVector(const Addresses& at, const KdaDecodeTiling& tiling, const Share& share,
                                 AwaitTokens awaitTokens) {
  RunForm<Recurrence>(at, tiling, share, awaitTokens);
}

}  // namespace decode
}  // namespace k3
