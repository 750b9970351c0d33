// KdaDecode: a KDA layer's decode step from its packed projection to its gated norm, in one launch.
//
// A task is up to eight tokens of one head of one sequence. The tokens do not update the state S [V, K] one
// by one. With k and q decayed from the first token, all of them meet the old state at once:
//
//   u[j] = beta[j] (v[j] - k[j] S^T - sum over i < j of Akk[j, i] u[i])
//   o[j] = q[j] S^T + sum over i <= j of Aqk[j, i] u[i]
//
// With a slot for each token, S then takes each token's decay and u k^T, and is stored. In replay form it is
// not: the tokens' (k, u, decay) are stored as records, and the next step applies the accepted ones to S
// before it uses S.
//
// The next task's tokens and state load while this one computes. A longer sequence is several tasks in a row
// (see tasks.h), between which S waits in the workspace, as float32.
//
// UB, in KiB: states in 2 x 16, out 2 x 16, half a state 32, old and new records 2 x 12, [k; q] 8,
//             [k; q] S^T 8, output gates 4, scratch 19, tokens in 20.
#pragma once

#include "tokens.h"

namespace k3 {
namespace decode {

class Kernel {
 public:
  __aicore__ inline Kernel(const Addresses& at, const KdaDecodeTiling& tiling, const Share& share)
      : tiling_(tiling),
        pool_(at.kda.state, tiling.kda.pool),
        records_(at.records, tiling.records),
        carry_(Global(at.workspace)[share.core * kDecodeCarryBytes]),
        tasks_(at.kda, at.accepted, tiling, share),
        tokens_(at, tiling, outQueue_) {}

  __aicore__ inline void Run() {
    Task next = tasks_.After({}, outQueue_);
    if (!next.exists) return;
    tokens_.Prefetch(next);
    PrefetchState(next, 0);
    while (next.exists) {
      const Task task = next;
      const uint32_t replayed = task.replayed;
      if (task.resumes) AwaitStores();
      if (replayed > 0) oldRecords_.Request(RecordRows(task, task.firstRecord, replayed));

      // 1. q, k, v = SiLU(conv(qkv)), with q and k normalised;  decay = exp(gate);  Akk and Aqk
      tokens_.Prepare(task);
      next = tasks_.After(task, outQueue_);
      if (next.exists) tokens_.Prefetch(next);
      const RecordView accepted{replayed > 0 ? oldRecords_.Receive<float>() : OldRecords::Get(), replayed};
      const RecordView tokens{Records::Get(), task.tokens.count};
      DecayToEnd(accepted);

      // The rows of S do not depend on each other, so half of them pass at a time.
      for (uint32_t row = 0; row < kKeyDim; row += kHalfRows) {
        LoadState(task);
        if (row == 0) {
          PrefetchState(task, kHalfRows);
        } else if (next.exists) {
          if (next.resumes) AwaitStores();
          PrefetchState(next, 0);
        }
        // 2. Replay: S = S * decay + sum of u k^T over the accepted tokens
        if (replayed > 0) {
          UpdateState(accepted, 0, replayed, row);
          if (task.part == Part::kFirstTokens) StoreState(task.source, task, row);
        }
        // 3. u = beta (v - k S^T - Akk u);  o = q S^T + Aqk u
        DeltaRule(tokens, row);
        // 4. With a slot for each token: S = S * decay[t] + u[t] k[t]^T, stored in that token's slot
        for (uint32_t t = 0; t < tokens.count && !tiling_.replay; ++t) {
          UpdateState(tokens, t, 1, row);
          StoreState(tasks_.Slot(task.sequence, task.FirstToken() + t), task, row);
          Barrier();
        }
        if (task.continues) {
          outQueue_.Store(Carried(row, kHalfRows), State::Get(), sizeof(float));
          Barrier();
        }
      }
      if (replayed > 0) oldRecords_.Release();
      if (tokens.count == 0) continue;
      // 5. Replay: store (k, u, decay) for the next step
      if (tiling_.replay) {
        outQueue_.Store(RecordRows(task, task.FirstToken(), tokens.count), tokens.data, sizeof(float));
      }
      // 6. out = RMSNorm(o) * weight * sigmoid(output gate)
      tokens_.GatedRmsNorm(task);
    }
  }

 private:
  __aicore__ inline GmRows RecordRows(const Task& task, uint32_t first, uint32_t count) const {
    return records_.Rows(task.records, task.head, 0, 3, count * kKeyDim, first * kKeyDim);
  }

  __aicore__ inline GmRows Carried(uint32_t first, uint32_t rows) const {
    return {carry_[first * kRowBytes], rows, kRowBytes, kRowBytes};
  }

  // Later loads see all that this core has stored so far.
  __aicore__ static inline void AwaitStores() {
    SetFlag<HardEvent::MTE3_MTE2>(0);
    WaitFlag<HardEvent::MTE3_MTE2>(0);
  }

  __aicore__ inline void PrefetchState(const Task& task, uint32_t first) {
    for (uint32_t row = first; row < first + kHalfRows; row += kTileRows) {
      statesIn_.Request(task.resumes ? Carried(row, kTileRows)
                                     : pool_.Rows(task.source, task.head, row, kTileRows));
    }
  }

  __aicore__ inline void LoadState(const Task& task) {
    const uint32_t elementBytes = task.resumes ? sizeof(float) : pool_.ElementBytes();
    for (uint32_t row = 0; row < kHalfRows; row += kTileRows) {
      statesIn_.Unpack(State::Get()[row * kKeyDim], elementBytes, kTileRows * kKeyDim);
    }
    Barrier();
  }

  // Two tiles go round the output queue once, so a later store to the same slot cannot overtake these.
  __aicore__ inline void StoreState(int64_t slot, const Task& task, uint32_t first) {
    if (!pool_.Holds(slot)) return;
    for (uint32_t row = 0; row < kHalfRows; row += kTileRows) {
      outQueue_.Store(pool_.Rows(slot, task.head, first + row, kTileRows), State::Get()[row * kKeyDim],
                      pool_.ElementBytes());
    }
  }

  // Decays the keys to the last token and gathers all decays in the first, so that S is decayed only once.
  __aicore__ static inline void DecayToEnd(const RecordView& records) {
    for (uint32_t j = 1; j < records.count; ++j) {
      MulByRow(records.Key(), records.Key(), records.Decay(j), j);
      Mul(records.Decay(), records.Decay(), records.Decay(j), kKeyDim);
      Barrier();
    }
  }

  // S = S * decay[first] + the sum of u k^T over `count` tokens.
  __aicore__ static inline void UpdateState(const RecordView& records, uint32_t first, uint32_t count,
                                            uint32_t row) {
    constexpr uint32_t kColumn = kHalfRows * kBlockFloats;
    static_assert(kTokens * kColumn * sizeof(float) <= Scratch::kBytes);
    MulByRow(State::Get(), State::Get(), records.Decay(first), kHalfRows);
    for (uint32_t j = 0; j < count; ++j) {
      const Floats column = Scratch::Get()[j * kColumn];
      ToColumn(column, records.Update(first + j)[row], kHalfRows);
      Barrier();
      AddOuterProduct(State::Get(), column, records.Key(first + j), kHalfRows);
    }
    Barrier();
  }

  // Turns this half of each v into u, and this half of each q S^T into o.
  __aicore__ static inline void DeltaRule(const RecordView& records, uint32_t row) {
    const Floats products = KqS::Get()[row];
    for (uint32_t i = 0; i < 2 * records.count; ++i) {
      Dots(products[i * kKeyDim], State::Get(), Kq::Get()[i * kKeyDim], 0, kHalfRows, Scratch::Get());
    }
    Barrier();
    for (uint32_t j = 0; j < records.count; ++j) {
      // u[j] is complete once the earlier tokens have added to its row, and then adds to the later rows.
      const Floats u = records.Update(j)[row], later = products[2 * j * kKeyDim];
      const uint32_t rows = 2 * (records.count - j);
      ToColumn(Scratch::Get(), Scores::Get()[j * 2 * kTokens], rows);
      Sub(u, u, later, kHalfRows);
      Barrier();
      Mul(u, u, Betas::Get()[j * kBlockFloats], kHalfRows, 1, BinaryRepeatParams(1, 1, 0, 0, 0, 0));
      Barrier();
      MulAddDst(later, u, Scratch::Get(), kHalfRows, rows, BinaryRepeatParams(1, 1, 0, kRowBlocks, 0, 1));
      Barrier();
    }
  }

  const KdaDecodeTiling& tiling_;
  const StatePool pool_, records_;
  const Bytes carry_;
  OutQueue<Out> outQueue_;
  InQueue<StatesIn> statesIn_;
  InQueue<OldRecords, StatesIn::kSlots + TokensIn::kSlots> oldRecords_;
  Tasks tasks_;
  TokenStage tokens_;
};

// All that one vector core does. It takes the whole UB and all events, and leaves the events free. Its last
// stores may be in flight when it returns. `awaitTokens()` runs once, before any token is read.
template <typename AwaitTokens>
__aicore__ inline void RunVector(const Addresses& at, const KdaDecodeTiling& tiling, const Share& share,
                                 AwaitTokens&& awaitTokens) {
  awaitTokens();
  Kernel(at, tiling, share).Run();
}

struct TokensAreThere {
  __aicore__ inline void operator()() const {}
};

}  // namespace decode
}  // namespace k3
