// A core's run of tasks. A head of a sequence is one task, unless its tokens or records outgrow the UB:
//
//   part           replays                           tokens     exists
//   kEarlyRecords  the old records 0 to 7            none       if more than eight were accepted
//   kFirstTokens   the other accepted records        0 to 7     always
//   kLaterTokens   the new records of tokens 0 to 7  from 8 on  if there are more than eight
#pragma once

#include "common/sequences.h"
#include "ub_plan.h"

namespace k3 {
namespace decode {

// Core `core` of `cores` works on its part of `heads` heads of every sequence, from `firstHead` on.
struct Share {
  uint32_t core, cores;
  int32_t firstHead, heads;
};

enum class Part { kEarlyRecords, kFirstTokens, kLaterTokens };

struct Task {
  bool exists;
  int64_t sequence;
  int32_t head;
  int64_t home;     // the slot of the conv state
  int64_t records;  // the slot of the records
  int64_t source;   // the slot of the state to start from
  uint32_t accepted;

  Part part;
  TokenRange tokens;
  uint32_t firstRecord;
  uint32_t replayed;
  bool resumes;    // from the state that the task before has left in the workspace
  bool continues;  // in the next task

  __aicore__ inline uint32_t FirstToken() const { return part == Part::kLaterTokens ? kTokens : 0; }
  // The conv state holds the last step's tokens, of which those after the accepted ones do not count.
  __aicore__ inline uint32_t ConvStateRow() const { return accepted > 0 ? accepted - 1 : 0; }
};

class Tasks {
 public:
  __aicore__ inline Tasks(const KdaAddresses& at, GM_ADDR accepted, const KdaDecodeTiling& tiling,
                          const Share& share)
      : tiling_(tiling),
        share_(share),
        pool_(at.state, tiling.kda.pool),
        out_(at.out, tiling.kda.out),
        sequence_(at.offsets, tiling.kda.packing),
        slots_(Global<int32_t>(at.slots)),
        accepted_(Global<int32_t>(accepted)) {
    const int64_t heads = tiling.kda.packing.sequences * share.heads;
    next_ = heads * share.core / share.cores;
    end_ = heads * (share.core + 1) / share.cores;
  }

  __aicore__ inline int64_t Slot(int64_t sequence, uint32_t token) const {
    return slots_.GetValue(sequence * tiling_.slotColumns + (tiling_.replay ? 0 : token));
  }

  // The task after `last`. Passes over padding, whose output it zeroes.
  template <typename OutQueue>
  __aicore__ inline Task After(const Task& last, OutQueue& outQueue) {
    if (last.continues) {
      return PartOf(last, last.part == Part::kEarlyRecords ? Part::kFirstTokens : Part::kLaterTokens);
    }
    while (next_ < end_) {
      Task task{};
      task.sequence = next_ / share_.heads;
      task.head = share_.firstHead + next_++ % share_.heads;
      while (sequence_.Index() < task.sequence) sequence_.Next();

      const int32_t least = tiling_.replay ? 0 : 1;
      const int32_t accepted = tiling_.hasAccepted ? accepted_.GetValue(task.sequence) : least;
      const bool fits = accepted >= least && accepted <= tiling_.steps && sequence_.Length() <= tiling_.steps;
      task.accepted = static_cast<uint32_t>(accepted);
      task.home = Slot(task.sequence, 0);
      task.source = fits ? Slot(task.sequence, task.ConvStateRow()) : -1;
      if (tiling_.replay) task.records = slots_.GetValue((task.sequence + 1) * tiling_.slotColumns - 1);
      const bool noRecords = tiling_.replay && (task.records < 0 || task.records >= tiling_.records.slots);
      const bool padding = !pool_.Holds(task.home) || !pool_.Holds(task.source) || noRecords;
      sequence_.ZeroUnused(outQueue, out_, padding, task.head, kKeyDim);
      // Without tokens, the replay form still has records to fold in.
      task.exists = !padding && (sequence_.Length() > 0 || (tiling_.replay && accepted > 0));
      if (task.exists) return PartOf(task, HasEarlyRecords(task) ? Part::kEarlyRecords : Part::kFirstTokens);
    }
    return {};
  }

 private:
  __aicore__ inline bool HasEarlyRecords(const Task& task) const {
    return tiling_.replay && task.accepted > kTokens;
  }

  __aicore__ inline Task PartOf(Task task, Part part) const {
    const bool early = part == Part::kEarlyRecords, first = part == Part::kFirstTokens;
    task.part = part;
    task.tokens = sequence_.Tokens(task.head, task.FirstToken(), early ? 0 : kTokens);
    task.firstRecord = first && HasEarlyRecords(task) ? kTokens : 0;
    task.replayed = !tiling_.replay ? 0 : first ? task.accepted - task.firstRecord : kTokens;
    task.resumes = first ? HasEarlyRecords(task) : !early;
    task.continues = first ? sequence_.Length() > kTokens : early;
    return task;
  }

  const KdaDecodeTiling& tiling_;
  const Share share_;
  const StatePool pool_;
  const TokenTensor out_;
  Sequences sequence_;
  GlobalTensor<int32_t> slots_, accepted_;
  int64_t next_, end_;
};

}  // namespace decode
}  // namespace k3
