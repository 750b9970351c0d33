// The vector cores' part of replay on A3, which leaves the state to the cube (see state_cube.h).
//
// The cube multiplies the old state, before it has folded the records into it. So the records count as
// earlier tokens of the same chunk. Each token has a pair of rows, w = [-beta k; q], and with j over the
// records and tokens
//
//   [u; o] = (w, decayed from the old state) S^T + [beta v; 0] + the sum of <w, k[j] decayed to w> u[j]
//
// While it waits for the first term, the vector core works out the scores <w, k[j]>, and prepares its next
// task.
//
// UB, in KiB: the fold's operands 24, where the products arrive later; the sum 16, from where X leaves first;
//             w 16, old records 24, scores 9.
#pragma once

#include "records.h"
#include "state_cube.h"

namespace k3 {
namespace decode {

class Replay {
 public:
  __aicore__ inline Replay(const Addresses& at, const KdaDecodeTiling& tiling, const Share& share,
                           const Tasks& tasks)
      : tasks_(tasks),
        staged_(tiling.batch.staged),
        message_(MessageOf(at, tiling.batch, share.core)),
        records_(at.records, tiling.records) {
    // Only the diagonal is ever written. Scores are summed and broadcast eight at a time.
    Duplicate(FoldOperands::Get(), 0.0f, Message::kGroups);
    Duplicate(Columns::Get(), 0.0f, Columns::kBytes / sizeof(float));
    Duplicate(Scores::Get(), 0.0f, Scores::kBytes / sizeof(float));
  }

  __aicore__ static inline Share TurnOf(const Share& share) { return SpreadOverCubes(share); }

  __aicore__ inline void Prefetch(const Task& task) { records_.Prefetch(task); }

  // The cube waits for both of its vector cores, so one without a task takes part too.
  __aicore__ inline Outputs Run(const Task& task, const Task& next, TokenStage& tokens) {
    const uint32_t count = task.live ? task.tokens.count : 0;
    const Accepted old = records_.Receive(task);
    const Floats sum = Sum::Get();
    records_.AwaitUpdates();
    if (task.live && staged_) SendState(task);
    if (old.count > 0) SendFoldOperands(old);
    if (count > 0) SendRows(old, count);
    SignalCube(kOperandsSent);

    if (count > 0) {
      SetFlag<HardEvent::MTE3_V>(kRowsEvent);
      records_.StoreKeysAndDecays(task);
      Score(count);
      WaitFlag<HardEvent::MTE3_V>(kRowsEvent);
      StartSum(count);
      AddRecords(old, count);
      records_.AwaitKeysAndDecays();
    }
    records_.Release(old);
    tokens.Prepare(next);

    Await(kProductsSent);
    if (count > 0) {
      const Floats products = FoldOperands::Get()[Message::kGroups];
      DataCopy(products, message_[Message::kProducts], 2 * count * kKeyDim);
      Order<HardEvent::MTE2_V>(kRowsEvent);
      Add(sum, sum, products, 2 * count * kKeyDim);
      AddTokens(count);
      records_.StoreUpdates(task, sum);
    }
    Prefetch(next);
    return {sum[kKeyDim], kPairFloats};
  }

 private:
  using Message = ReplayMessage;
  static constexpr uint32_t kPairFloats = 2 * kKeyDim, kPairBlocks = 2 * kRowBlocks;
  static constexpr int32_t kStateEvent = 0, kFoldEvent = 1, kRowsEvent = 2;

  using FoldOperands = InUb<0, Message::kRows * sizeof(float)>;
  using Sum = InUb<FoldOperands::kEnd, kTokens * kPairFloats * sizeof(float)>;
  using Pairs = InUb<Sum::kEnd, kTokens * kPairFloats * sizeof(float)>;
  using OldRecords = InUb<Pairs::kEnd + kBankSkew, Accepted::kBytes>;
  // A block for each score of a key against a later row of w. The last key comes first.
  using Columns = InUb<OldRecords::kEnd, kTokens * kTokens * kBlockBytes>;
  using Scores = InUb<Columns::kEnd, kTokens * kTokens * sizeof(float)>;
  static_assert(Scores::kEnd <= kFormBytes);

  __aicore__ static inline Floats ColumnOf(uint32_t j, uint32_t count) {
    return Columns::Get()[(count - 1 - j) * (count - 1 - j) * kBlockFloats];
  }

  // A state of bfloat16, or with rows too far apart, goes to the workspace as float32.
  __aicore__ inline void SendState(const Task& task) {
    constexpr uint32_t kRows = Sum::kBytes / kRowBytes;
    const Raw raw = Pairs::Get<uint8_t>();
    for (uint32_t row = 0; row < kKeyDim; row += kRows) {
      Order<HardEvent::V_MTE2>(kStateEvent);
      CopyIn(raw, tasks_.State(task.source, task).Slice(row, kRows));
      Order<HardEvent::MTE2_V>(kStateEvent);
      ToFloats(Sum::Get(), raw, tasks_.Pool().ElementBytes(), kRows * kKeyDim);
      Order<HardEvent::V_MTE3>(kStateEvent);
      DataCopy(message_[Message::kState + row * kKeyDim], Sum::Get(), kRows * kKeyDim);
      Order<HardEvent::MTE3_V>(kStateEvent);
    }
  }

  // Decays the keys to the last record and gathers all decays in the first, so that S is decayed only once.
  __aicore__ inline void SendFoldOperands(const Accepted& old) {
    const uint32_t groups = DivideUp(old.count, Message::kGroupRecords);
    if (const uint32_t unused = groups * Message::kGroupRecords - old.count) {
      Duplicate(old.Key(old.count), 0.0f, unused * kKeyDim);
      Duplicate(old.Update(old.count), 0.0f, unused * kKeyDim);
    }
    for (uint32_t j = old.count - 1; j > 0; --j) {
      Mul(old.Decay(j - 1), old.Decay(j - 1), old.Decay(j), kKeyDim);
      Barrier();
    }
    if (old.count > 1) Mul(old.Key(), old.Key(), old.Decay(1), (old.count - 1) * kKeyDim);
    WriteDiagonal(old.Decay());
    Barrier();
    for (uint32_t group = 0; group < groups; ++group) TransposeGroup(old, group);
    Order<HardEvent::V_MTE3>(kFoldEvent);
    DataCopy(message_, FoldOperands::Get(), Message::kGroups + groups * Message::kGroupFloats);
  }

  // Fractal c of the diagonal has eight decays, in its upper square if c is even and else in its lower one.
  __aicore__ static inline void WriteDiagonal(const Floats& decay) {
    constexpr uint32_t kSquare = kBlockFloats * kBlockFloats;
    uint64_t diagonal[2] = {0x8040201008040201, 0};
    for (uint32_t odd = 0; odd < 2; ++odd) {
      Adds(FoldOperands::Get()[odd * 3 * kSquare], decay[odd * kBlockFloats], 0.0f, diagonal, kRowBlocks / 2,
           UnaryRepeatParams(1, 0, 4 * kSquare / kBlockFloats, 2));
    }
  }

  // The instruction turns a block from each of sixteen rows: here eight keys and eight updates.
  __aicore__ static inline void TransposeGroup(const Accepted& old, uint32_t group) {
    constexpr uint32_t kRecords = Message::kGroupRecords;
    const Floats keys = FoldOperands::Get()[Message::kGroups + group * Message::kGroupFloats];
    Floats targets[2 * kRecords], sources[2 * kRecords];
    for (uint32_t i = 0; i < kRecords; ++i) {
      sources[i] = old.Key(group * kRecords + i);
      sources[kRecords + i] = old.Update(group * kRecords + i);
      targets[2 * i] = keys[i * kRecords];
      targets[2 * i + 1] = keys[(kKeyDim + i) * kRecords];
    }
    TransDataTo5HD(targets, sources, TransDataTo5HDParams(false, false, kRowBlocks, kRecords, 1));
  }

  // Leaves w in Pairs, and sends it decayed from the old state.
  __aicore__ inline void SendRows(const Accepted& old, uint32_t count) {
    const Floats w = Pairs::Get(), x = Sum::Get(), decays = Decays::Get();
    const Floats minusBetas = Scratch::Get(), sofar = minusBetas[kTokens * kKeyDim + kRepeatFloats];
    DataCopy(w, Qkv::Get(), count * kPairFloats);
    Muls(minusBetas, Betas::Get(), -1.0f, count * kBlockFloats);
    if (old.count > 0) {
      Mul(sofar, decays, old.Decay(), kKeyDim);
    } else {
      DataCopy(sofar, decays, kKeyDim);
    }
    Barrier();
    for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats) {
      Mul(w[c], w[c], minusBetas, kRepeatFloats, count,
          BinaryRepeatParams(1, 1, 0, kPairBlocks, kPairBlocks, 1));
    }
    for (uint32_t t = 1; t < count; ++t) {
      if (t > 1) Barrier();
      Mul(sofar[t * kKeyDim], sofar[(t - 1) * kKeyDim], decays[t * kKeyDim], kKeyDim);
    }
    Barrier();
    for (uint32_t c = 0; c < kPairFloats; c += kRepeatFloats) {
      Mul(x[c], w[c], sofar[c % kKeyDim], kRepeatFloats, count,
          BinaryRepeatParams(1, 1, 1, kPairBlocks, kPairBlocks, kRowBlocks));
    }
    Order<HardEvent::V_MTE3>(kRowsEvent);
    DataCopy(message_[Message::kRows], x, count * kPairFloats);
  }

  // From the last token back, the rows of w after key j meet that key, and then take on its decay.
  __aicore__ static inline void Score(uint32_t count) {
    const Floats products = Scratch::Get();
    for (uint32_t j = count; j-- > 0;) {
      const Floats pairs = Pairs::Get()[j * kPairFloats], key = Qkv::Get()[j * kPairFloats];
      const uint32_t rows = 2 * (count - j) - 1;
      const BinaryRepeatParams strides(1, 1, 1, kRepeatBlocks, kRowBlocks, 0);
      Barrier();
      Mul(products, pairs[kKeyDim], key, kRepeatFloats, rows, strides);
      Barrier();
      MulAddDst(products, pairs[kKeyDim + kRepeatFloats], key[kRepeatFloats], kRepeatFloats, rows, strides);
      Barrier();
      BlockReduceSum(ColumnOf(j, count), products, rows, kRepeatFloats, 1, 1, kRepeatBlocks);
      MulByRow(pairs, pairs, Decays::Get()[j * kKeyDim], rows + 1);
    }
    Barrier();
    BlockReduceSum(Scores::Get(), Columns::Get(), DivideUp(count * count, kBlockFloats), kRepeatFloats, 1, 1,
                   kRepeatBlocks);
    Barrier();
    ToColumn(Columns::Get(), Scores::Get(), count * count);
  }

  // [beta v; 0]
  __aicore__ static inline void StartSum(uint32_t count) {
    const Floats sum = Sum::Get(), values = Qkv::Get()[count * kPairFloats];
    for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats) {
      Mul(sum[c], values[c], Betas::Get(), kRepeatFloats, count,
          BinaryRepeatParams(1, 1, 0, kPairBlocks, kRowBlocks, 1));
      Duplicate(sum[kKeyDim + c], 0.0f, kRepeatFloats, count, 1, kPairBlocks);
    }
    Barrier();
  }

  // Score has decayed w from the first token, and the keys are decayed to the last record. As many records go
  // at once as the scratch has room for.
  __aicore__ static inline void AddRecords(const Accepted& old, uint32_t count) {
    const uint32_t rows = 2 * count, atOnce = kNormRows / rows;
    const Floats w = Pairs::Get(), scratch = Scratch::Get();
    const BinaryRepeatParams strides(1, 1, 1, kRepeatBlocks, kRowBlocks, 0);
    for (uint32_t first = 0; first < old.count; first += atOnce) {
      const uint32_t records = Lesser(atOnce, old.count - first);
      for (uint32_t j = 0; j < records; ++j) {
        Mul(scratch[j * rows * kRepeatFloats], w, old.Key(first + j), kRepeatFloats, rows, strides);
      }
      Barrier();
      for (uint32_t j = 0; j < records; ++j) {
        MulAddDst(scratch[j * rows * kRepeatFloats], w[kRepeatFloats], old.Key(first + j)[kRepeatFloats],
                  kRepeatFloats, rows, strides);
      }
      Barrier();
      SumRepeats(Scores::Get(), scratch, records * rows);
      Barrier();
      ToColumn(scratch, Scores::Get(), records * rows);
      Barrier();
      for (uint32_t j = 0; j < records; ++j) {
        AddOuterProduct(Sum::Get(), scratch[j * rows * kBlockFloats], old.Update(first + j), rows);
        Barrier();
      }
    }
  }

  // Forward substitution: u[j] is complete once the earlier tokens have added to its row.
  __aicore__ static inline void AddTokens(uint32_t count) {
    for (uint32_t j = 0; j < count; ++j) {
      const Floats u = Sum::Get()[j * kPairFloats];
      Barrier();
      AddOuterProduct(u[kKeyDim], ColumnOf(j, count), u, 2 * (count - j) - 1);
    }
  }

  const Tasks& tasks_;
  const bool staged_;
  const GlobalTensor<float> message_;
  Records<OldRecords> records_;
};

}  // namespace decode
}  // namespace k3
