// A core's run of tasks. A task is one head of one sequence, and the cores take them in turn.
#pragma once

#include "common/kda_inputs.h"
#include "common/sequences.h"
#include "kda_decode_tiling.h"

namespace k3 {
namespace decode {

struct Addresses {
  KdaAddresses kda;
  GM_ADDR outputGate;
  GM_ADDR convWeight;
  GM_ADDR normWeight;
  GM_ADDR convState;
  GM_ADDR records;
  GM_ADDR accepted;
  GM_ADDR workspace;
  GM_ADDR layers = nullptr;
};

// Core `core` of `cores` works on its part of `heads` heads of every sequence, from `firstHead` on.
struct Share {
  uint32_t core, cores;
  int32_t firstHead, heads;
};

// In bytes, from the start of each operand to a layer's pool.
struct LayerOffsets {
  int64_t convState, state, records;
};

__aicore__ inline GmRows Moved(const GmRows& rows, int64_t bytes) {
  return {rows.data[bytes], rows.count, rows.bytes, rows.stride};
}

struct Task {
  bool exists;
  bool padding;
  // Whether there is anything to do. Without tokens, the replay form still has records to fold in.
  bool live;
  LayerOffsets layer;
  int64_t sequence;
  TokenRange tokens;
  uint32_t accepted;
  int64_t home;     // the slot of the conv state
  int64_t records;  // the slot of the records
  int64_t source;   // the slot of the state to start from

  // The conv state holds the last step's tokens, of which those after the accepted ones do not count.
  __aicore__ inline uint32_t ConvStateRow() const { return accepted > 0 ? accepted - 1 : 0; }
};

class Tasks {
 public:
  __aicore__ inline Tasks(const Addresses& at, const DecodeBatch& batch, const Share& share)
      : batch_(batch),
        share_(share),
        packing_{batch.sequences, batch.tokens, 1},
        poolArguments_{batch.slots,     batch.slotStride,   batch.headStride,
                       batch.rowStride, batch.elementBytes, batch.nullSlot},
        pool_(at.kda.state, poolArguments_),
        sequence_(at.kda.offsets, packing_),
        slots_(Global<int32_t>(at.kda.slots)),
        accepted_(Global<int32_t>(at.accepted)),
        layers_(Global<int64_t>(at.layers)),
        next_(share.core) {}

  // The same for all cores. A core's task of the last round may not exist.
  __aicore__ inline int64_t Rounds() const { return DivideUp<int64_t>(Count(), share_.cores); }

  __aicore__ inline const StatePool& Pool() const { return pool_; }
  __aicore__ inline GmRows State(int64_t slot, const Task& task) const {
    return Moved(pool_.Rows(slot, task.tokens.head, 0, kKeyDim), task.layer.state);
  }
  __aicore__ inline int64_t Slot(int64_t sequence, uint32_t column) const {
    return slots_.GetValue(sequence * batch_.slotColumns + column);
  }

  __aicore__ inline Task Next() {
    Task task{};
    task.exists = next_ < Count();
    if (!task.exists) return task;
    const int64_t row = next_ / share_.heads;
    task.sequence = row % packing_.sequences;
    task.tokens.head = share_.firstHead + next_ % share_.heads;
    if (batch_.layers > 0) {
      const int64_t at = 3 * (row / packing_.sequences);
      task.layer = {layers_.GetValue(at), layers_.GetValue(at + 1), layers_.GetValue(at + 2)};
    } else {
      while (sequence_.Index() < task.sequence) sequence_.Next();
      task.tokens = sequence_.Tokens(task.tokens.head, 0, packing_.tokens);
    }
    next_ += share_.cores;

    const bool replay = batch_.recordSlots > 0;
    const int32_t least = replay ? 0 : 1;
    const int32_t accepted = batch_.hasAccepted ? accepted_.GetValue(task.sequence) : least;
    const bool fits = accepted >= least && accepted <= batch_.steps &&
                      task.tokens.count <= static_cast<uint32_t>(batch_.steps);
    task.accepted = static_cast<uint32_t>(accepted);
    task.home = Slot(task.sequence, 0);
    task.source = !fits ? -1 : replay ? task.home : Slot(task.sequence, task.ConvStateRow());
    if (replay) task.records = Slot(task.sequence, batch_.slotColumns - 1);
    const bool noRecords = replay && (task.records < 0 || task.records >= batch_.recordSlots);
    task.padding = !pool_.Holds(task.home) || !pool_.Holds(task.source) || noRecords;
    task.live = !task.padding && (task.tokens.count > 0 || (replay && accepted > 0));
    return task;
  }

  // The same, and zeroes the output that no token of a live sequence will write.
  template <typename OutQueue>
  __aicore__ inline Task Next(OutQueue& outQueue, const TokenTensor& out) {
    const Task task = Next();
    if (task.exists && batch_.layers == 0)
      sequence_.ZeroUnused(outQueue, out, task.padding, task.tokens.head, kKeyDim);
    return task;
  }

 private:
  __aicore__ inline int64_t Count() const {
    return Greater<int64_t>(batch_.layers, 1) * packing_.sequences * share_.heads;
  }

  const DecodeBatch& batch_;
  const Share share_;
  const Packing packing_;
  const PoolArguments poolArguments_;
  const StatePool pool_;
  Sequences sequence_;
  GlobalTensor<int32_t> slots_, accepted_;
  GlobalTensor<int64_t> layers_;
  int64_t next_;
};

}  // namespace decode
}  // namespace k3
