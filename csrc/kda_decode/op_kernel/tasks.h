// A core's run of tasks, each one head of one sequence.
#pragma once

#include "common/kda_inputs.h"
#include "common/sequences.h"
#include "kda_decode_tiling.h"

namespace k3 {
namespace decode {

struct Task {
  bool exists;
  TokenRange tokens;
  int64_t sequence;
  int64_t home;     // the slot of the conv state
  int64_t records;  // the slot of the records
  int64_t source;   // the slot of the state to start from
  uint32_t accepted;

  // The conv state holds the last step's tokens, of which those after the accepted ones do not count.
  __aicore__ inline uint32_t ConvStateRow() const { return accepted > 0 ? accepted - 1 : 0; }
};

class Tasks {
 public:
  __aicore__ inline Tasks(const KdaAddresses& at, GM_ADDR accepted, const KdaDecodeTiling& tiling)
      : tiling_(tiling),
        pool_(at.state, tiling.kda.pool),
        out_(at.out, tiling.kda.out),
        sequence_(at.offsets, tiling.kda.packing),
        slots_(Global<int32_t>(at.slots)),
        accepted_(Global<int32_t>(accepted)) {
    const int64_t tasks = tiling.kda.packing.sequences * tiling.kda.heads;
    next_ = tasks * GetBlockIdx() / GetBlockNum();
    end_ = tasks * (GetBlockIdx() + 1) / GetBlockNum();
  }

  __aicore__ inline int64_t Slot(int64_t sequence, uint32_t token) const {
    return slots_.GetValue(sequence * tiling_.slotColumns + (tiling_.replay ? 0 : token));
  }

  // Passes over padding, whose output it zeroes.
  template <typename OutQueue>
  __aicore__ inline Task Next(OutQueue& outQueue) {
    while (next_ < end_) {
      const int64_t index = next_ / tiling_.kda.heads;
      const int32_t head = next_++ % tiling_.kda.heads;
      while (sequence_.Index() < index) sequence_.Next();

      const int32_t least = tiling_.replay ? 0 : 1;
      const int32_t accepted = tiling_.hasAccepted ? accepted_.GetValue(index) : least;
      Task task{false, sequence_.Tokens(head, 0, tiling_.steps), index, Slot(index, 0), 0,
                -1,    static_cast<uint32_t>(accepted)};
      if (accepted >= least && accepted <= tiling_.steps && sequence_.Length() <= tiling_.steps) {
        task.source = Slot(index, task.ConvStateRow());
      }
      if (tiling_.replay) task.records = slots_.GetValue((index + 1) * tiling_.slotColumns - 1);
      const bool noRecords = tiling_.replay && (task.records < 0 || task.records >= tiling_.records.slots);
      const bool padding = !pool_.Holds(task.home) || !pool_.Holds(task.source) || noRecords;
      sequence_.ZeroUnused(outQueue, out_, padding, head, kKeyDim);
      // Without tokens, the replay form still has records to fold in.
      task.exists = !padding && (task.tokens.count > 0 || (tiling_.replay && accepted > 0));
      if (task.exists) return task;
    }
    return {};
  }

 private:
  const KdaDecodeTiling& tiling_;
  const StatePool pool_;
  const TokenTensor out_;
  Sequences sequence_;
  GlobalTensor<int32_t> slots_, accepted_;
  int64_t next_, end_;
};

}  // namespace decode
}  // namespace k3
