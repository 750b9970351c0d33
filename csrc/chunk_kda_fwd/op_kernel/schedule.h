// Who works on what. Every core walks the offsets itself and comes to the same answer.
//
// An item is one chunk of one head. The items are numbered by group of heads, then by sequence, by chunk and
// by head. A sequence that is padding has none.
#pragma once

#include "common/sequences.h"
#include "common/slot_table.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

__aicore__ inline int32_t ChunksOf(const Sequences& sequence, const SlotTable& table) {
  return table.IsPadding(sequence.Index()) ? 0 : DivideUp<int64_t>(sequence.Length(), kChunk);
}

// The items of one sequence and one group of heads. It only moves forward.
class Cursor {
 public:
  __aicore__ inline Cursor(const Sequences& first, const SlotTable& table, const ChunkKdaFwdTiling& tiling)
      : sequence_(first), table_(table), tiling_(tiling) {
    Enter();
  }

  // Moves to those that include `item`, which must exist.
  __aicore__ inline void Seek(int32_t item) {
    while (item >= End()) {
      first = End();
      sequence_.Next();
      if (sequence_.Done()) {
        firstHead_ += heads;
        sequence_.Restart();
      }
      Enter();
    }
  }

  __aicore__ inline int32_t End() const { return first + chunks * heads; }
  __aicore__ inline int64_t Sequence() const { return sequence_.Index(); }
  // `head` counts within the group.
  __aicore__ inline TokenRange Tokens(int32_t chunk, int32_t head) const {
    return sequence_.Tokens(firstHead_ + head, int64_t{chunk} * kChunk, kChunk);
  }
  // Moves to the item. It has no place in the workspace yet.
  __aicore__ inline Item Find(int32_t item) {
    Seek(item);
    const int32_t chunk = (item - first) / heads;
    return {Tokens(chunk, (item - first) % heads),
            Sequence(),
            int64_t{chunk} * kChunk,
            sequence_.Length(),
            {},
            {}};
  }

  int32_t first = 0, chunks, heads;

 private:
  __aicore__ inline void Enter() {
    chunks = ChunksOf(sequence_, table_);
    heads = Lesser(tiling_.groupHeads, tiling_.kda.heads - firstHead_);
  }

  Sequences sequence_;
  const SlotTable& table_;
  const ChunkKdaFwdTiling& tiling_;
  int32_t firstHead_ = 0;
};

// The preparation goes in steps, in each of which every vector core takes one item.
class Items {
 public:
  __aicore__ inline Items(const Sequences& first, const SlotTable& table, int32_t heads)
      : inStep(2 * GetBlockNum()), count(Chunks(first, table) * heads), steps(DivideUp(count, inStep)) {}

  // The first sides fill up first.
  __aicore__ inline int32_t Of(int32_t core, uint32_t side, int32_t step) const {
    return step * inStep + side * GetBlockNum() + core;
  }
  __aicore__ inline bool Has(int32_t item) const { return item >= 0 && item < count; }

  const int32_t inStep, count, steps;

 private:
  __aicore__ static inline int32_t Chunks(Sequences sequence, const SlotTable& table) {
    int32_t chunks = 0;
    for (; !sequence.Done(); sequence.Next()) chunks += ChunksOf(sequence, table);
    return chunks;
  }
};

// A unit is some value channels of one head of one sequence. The cube cores take the units in turn, and this
// steps through one core's units, chunk by chunk. No core has two units of one sequence and group, so it ends
// each before the next one's chunks are prepared.
class ScanCursor {
 public:
  __aicore__ inline ScanCursor(const Cursor& first, const Items& items, int32_t valueDim, int32_t core)
      : cursor_(first), items_(items), valueDim_(valueDim), unit_(core) {
    FindUnit(0);
  }

  __aicore__ inline void Next() {
    item += cursor_.heads;
    if (++chunk_ < cursor_.chunks) return;
    unit_ += GetBlockNum() - Units();
    FindUnit(cursor_.End());
  }

  __aicore__ inline int32_t Heads() const { return cursor_.heads; }
  __aicore__ inline bool AtLastChunk() const { return chunk_ + 1 == cursor_.chunks; }
  __aicore__ inline int64_t Sequence() const { return cursor_.Sequence(); }
  // How many tokens of the sequence lie before the end of this chunk.
  __aicore__ inline int64_t Progress() const { return int64_t{chunk_} * kChunk + Tokens().count; }
  __aicore__ inline TokenRange Tokens() const { return cursor_.Tokens(chunk_, head_); }

  // Past the last unit, this is above every item.
  int32_t item;
  uint32_t width, firstChannel;

 private:
  __aicore__ inline int32_t Units() const { return cursor_.heads * valueDim_ / width; }

  // Narrow units occupy more cores, but each repeats the loads of the pack. So a unit is as wide as it can be
  // without falling over two steps behind, or leaving cores idle at the end.
  __aicore__ inline void ChooseWidth() {
    const int64_t cores = GetBlockNum();
    const int64_t items = Lesser(cursor_.End() + 2 * items_.inStep, items_.count) - cursor_.first;
    for (width = kMinWidth; width < kMaxWidth; width *= 2)
      if (Units() <= cores && cores * cursor_.chunks * 2 * width > items * valueDim_) return;
  }

  __aicore__ inline void FindUnit(int32_t from) {
    for (item = INT32_MAX; items_.Has(from); from = cursor_.End()) {
      cursor_.Seek(from);
      ChooseWidth();
      if (unit_ < Units()) {
        const int32_t parts = valueDim_ / width;
        chunk_ = 0;
        head_ = unit_ / parts;
        firstChannel = unit_ % parts * width;
        item = from + head_;
        return;
      }
      unit_ -= Units();
    }
  }

  Cursor cursor_;
  const Items& items_;
  const int32_t valueDim_;
  int32_t unit_;  // among those at the cursor
  int32_t head_, chunk_;
};

}  // namespace chunk
}  // namespace k3
