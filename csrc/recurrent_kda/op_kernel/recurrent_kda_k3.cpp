// RecurrentKda: the delta rule token by token, in place on a pool of states S [V, K].
//
//   S *= decay;  u = beta (v - S k);  S += u k^T;  o = S q
//
// The rows of S are independent. A task is some rows of one head of one sequence, and each vector core takes
// a run of tasks. It activates the tokens once, then streams the rows through in tiles. The time goes to
// moving the state, so one tile loads while the last is updated and the one before it is stored.
//
// UB, in KiB: states in 2 x 16, states out 3 x 16, tokens in 22, outputs 2 x 1,
//             S 16, q, k, decay and v 4 x 8, scratch 19, small vectors 3.
#include "common/kda_steps.h"
#include "common/sequences.h"
#include "recurrent_kda_tiling.h"

namespace k3 {
namespace recurrent {

// Longer sequences are right too, but activate their tokens again for each tile.
constexpr uint32_t kTokens = 16;
constexpr uint32_t kRows = kRecurrentTileRows;

// All that a task needs of its tokens arrives in one slot, so it waits for memory once.
constexpr uint32_t kRawQueries = 0;
constexpr uint32_t kRawKeys = kRawQueries + kTokens * kKeyDim * sizeof(bfloat16_t);
constexpr uint32_t kRawValues = kRawKeys + kTokens * kKeyDim * sizeof(bfloat16_t);
constexpr uint32_t kRawGate = kRawValues + kTokens * kRecurrentMaxRows * sizeof(bfloat16_t);
constexpr uint32_t kRawBetas = kRawGate + kTokens * kRowBytes;
constexpr uint32_t kRawConstants = kRawBetas + kTokens * kBlockBytes;
constexpr uint32_t kRawBytes = kRawConstants + 2 * kRowBytes;
static_assert(kRawConstants + Gate::kConstantBytes <= kRawBytes);

using StatesIn = InUb<0, kRows * kRowBytes, 2>;
using StatesOut = InUb<StatesIn::kEnd, kRows * kRowBytes, 3>;
using TokensIn = InUb<StatesOut::kEnd, kRawBytes>;
using TokensOut = InUb<TokensIn::kEnd, kTokens * kRows * sizeof(bfloat16_t), 2>;
using State = InUb<TokensOut::kEnd, kRows * kRowBytes>;
// The keys follow the last query, so that one norm serves both.
using Qk = InUb<State::kEnd + kBankSkew, 2 * kTokens * kRowBytes>;
using Decays = InUb<Qk::kEnd, kTokens * kRowBytes>;
using Values = InUb<Decays::kEnd, kTokens * kRecurrentMaxRows * sizeof(float)>;
using Betas = InUb<Values::kEnd, kTokens * sizeof(float)>;
using BetaColumn = InUb<Betas::kEnd, kTokens * kBlockBytes>;
using Outputs = InUb<BetaColumn::kEnd, kTokens * kRows * sizeof(float)>;
using Scratch = InUb<Outputs::kEnd, KdaInputs::kScratchBytes>;

class Kernel {
 public:
  __aicore__ inline Kernel(const KdaAddresses& at, GM_ADDR accepted, const RecurrentKdaTiling& tiling)
      : tiling_(tiling),
        inputs_(at, tiling.kda),
        pool_(at.state, tiling.kda.pool),
        out_(at.out, tiling.kda.out),
        sequence_(at.offsets, tiling.kda.packing),
        slots_(Global<int32_t>(at.slots)),
        accepted_(Global<int32_t>(accepted)) {}

  __aicore__ inline void Run() {
    const int64_t parts = tiling_.kda.valueDim / tiling_.taskRows;
    const int64_t perSequence = tiling_.kda.heads * parts;
    const int64_t tasks = tiling_.kda.packing.sequences * perSequence;
    const int64_t end = tasks * (GetBlockIdx() + 1) / GetBlockNum();
    for (int64_t task = tasks * GetBlockIdx() / GetBlockNum(); task < end; ++task) {
      while (sequence_.Index() < task / perSequence) sequence_.Next();
      RunTask(task % perSequence / parts, task % parts * tiling_.taskRows);
    }
  }

 private:
  // The slot of a token of this sequence, or -1.
  __aicore__ inline int64_t Slot(int64_t token) const {
    const int64_t columns = tiling_.slotColumns;
    if (token < 0 || token >= (columns ? columns : sequence_.Length())) return -1;
    return slots_.GetValue((columns ? sequence_.Index() * columns : sequence_.Start()) + token);
  }

  __aicore__ inline void RunTask(int32_t head, uint32_t firstRow) {
    const int64_t length = sequence_.Length();
    const int64_t accepted = tiling_.hasAccepted ? accepted_.GetValue(sequence_.Index()) : 1;
    const int64_t source = Slot(accepted - 1);
    sequence_.ZeroUnused(tokensOut_, out_, !pool_.Holds(source), head, tiling_.taskRows, firstRow);
    if (!pool_.Holds(source) || length == 0) return;

    statesIn_.Request(pool_.Rows(source, head, firstRow, kRows));
    for (uint32_t row = 0; row < tiling_.taskRows; row += kRows) {
      for (int64_t token = 0; token < length; token += kTokens) {
        const TokenRange range = sequence_.Tokens(head, token, kTokens);
        const bool activates = row == 0 || length > kTokens;
        if (activates) Request(range, firstRow);
        const bool hasNextTile = token == 0 && row + kRows < tiling_.taskRows;
        const GmRows nextTile = pool_.Rows(source, head, firstRow + row + kRows, kRows);
        // The activation holds up the scalar unit, and one token's step is too short to hide a load after it.
        if (hasNextTile && length == 1) statesIn_.Request(nextTile);
        if (activates) Activate(range);
        if (hasNextTile && length > 1) statesIn_.Request(nextTile);
        if (token == 0) {
          lastSlots_[0] = lastSlots_[1] = -1;
          statesIn_.Unpack(State::Get(), pool_.ElementBytes(), kRows * kKeyDim);
          Barrier();
        }
        for (uint32_t t = 0; t < range.count; ++t) {
          const Floats o = Outputs::Get()[t * kRows];
          const Token at = TokenAt(t, range.count, row);
          StartDeltaStep(State::Get(), o, at, kRows, Scratch::Get());
          Save(token + t, head, firstRow + row);
          FinishDeltaStep(State::Get(), o, at, kRows, Scratch::Get());
          // A3's step has barriers of its own after the save.
          if (K3_VECTOR_REGISTERS || t + 1 == range.count) Barrier();
        }
        tokensOut_.Store(out_.Rows(range, kRows, firstRow + row), Outputs::Get(), sizeof(bfloat16_t));
      }
    }
  }

  __aicore__ inline void Request(const TokenRange& range, uint32_t firstRow) {
    const Raw raw = tokensIn_.Acquire<uint8_t>();
    CopyIn(raw[kRawQueries], inputs_.KeyRows(inputs_.q, range));
    CopyIn(raw[kRawKeys], inputs_.KeyRows(inputs_.k, range));
    CopyIn(raw[kRawValues], inputs_.v.Rows(range, tiling_.taskRows, firstRow));
    CopyIn(raw[kRawGate], inputs_.gate.input.Rows(range, kKeyDim));
    CopyIn(raw[kRawBetas], inputs_.beta.Rows(range, 1));
    inputs_.gate.CopyConstants(raw[kRawConstants], range.head);
    tokensIn_.Publish();
  }

  __aicore__ inline void Activate(const TokenRange& range) {
    const Raw raw = tokensIn_.Receive<uint8_t>();
    const uint32_t count = range.count * kKeyDim;
    const Floats qk = Qk::Get();
    ToFloats(qk, raw[kRawQueries], sizeof(bfloat16_t), count);
    ToFloats(qk[count], raw[kRawKeys], sizeof(bfloat16_t), count);
    ToFloats(Values::Get(), raw[kRawValues], sizeof(bfloat16_t), range.count * tiling_.taskRows);
    ToFloats(Decays::Get(), raw[kRawGate], inputs_.gate.input.ElementBytes(), count);
    inputs_.gate.ToDecay(Decays::Get(), range.count, raw[kRawConstants], Scratch::Get());
    inputs_.ActivateBeta(Betas::Get(), kTokens, raw[kRawBetas], range.count, Scratch::Get());
    tokensIn_.Release();
    ToColumn(BetaColumn::Get(), Betas::Get(), range.count);
    if (tiling_.kda.l2Norm) {
      L2Norm(qk, 2 * range.count, Scratch::Get());
      Barrier();
    }
    Muls(qk, qk, tiling_.kda.scale, count);
    Barrier();
  }

  __aicore__ inline Token TokenAt(uint32_t t, uint32_t count, uint32_t row) const {
    return {Qk::Get()[(count + t) * kKeyDim], Qk::Get()[t * kKeyDim], Decays::Get()[t * kKeyDim],
            Values::Get()[t * tiling_.taskRows + row], BetaColumn::Get()[t * kBlockFloats]};
  }

  __aicore__ inline void Save(int64_t token, int32_t head, uint32_t row) {
    const int64_t slot = Slot(token);
    const bool overwritten = token + 1 < sequence_.Length() && Slot(token + 1) == slot;
    if (!pool_.Holds(slot) || overwritten) return;
    // Stores that are on their way together may land in any order.
    if (slot == lastSlots_[0] || slot == lastSlots_[1]) PipeBarrier<PIPE_MTE3>();
    lastSlots_[1] = lastSlots_[0];
    lastSlots_[0] = slot;
    statesOut_.Store(pool_.Rows(slot, head, row, kRows), State::Get(), pool_.ElementBytes());
  }

  const RecurrentKdaTiling& tiling_;
  KdaInputs inputs_;
  StatePool pool_;
  TokenTensor out_;
  Sequences sequence_;
  GlobalTensor<int32_t> slots_;
  GlobalTensor<int32_t> accepted_;
  InQueue<StatesIn> statesIn_;
  InQueue<TokensIn, StatesIn::kSlots> tokensIn_;
  OutQueue<StatesOut> statesOut_;
  OutQueue<TokensOut, StatesOut::kSlots> tokensOut_;
  int64_t lastSlots_[StatesOut::kSlots - 1];  // to which this tile was stored
};

}  // namespace recurrent
}  // namespace k3

extern "C" __global__ __aicore__ void recurrent_kda_k3(GM_ADDR q, GM_ADDR k, GM_ADDR v, GM_ADDR gate,
                                                       GM_ADDR beta, GM_ADDR state, GM_ADDR aLog,
                                                       GM_ADDR dtBias, GM_ADDR offsets, GM_ADDR slots,
                                                       GM_ADDR accepted, GM_ADDR out, GM_ADDR stateOut,
                                                       GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::RecurrentKdaTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::KdaAddresses at{q, k, v, gate, beta, stateOut, aLog, dtBias, offsets, slots, out};
  k3::recurrent::Kernel kernel(at, accepted, tiling);
  kernel.Run();
}
