// Who works on what. Every core walks the offsets itself and comes to the same answer.
#pragma once

#include "chunk_kda_fwd_tiling.h"
#include "common/sequences.h"
#include "common/slot_table.h"

namespace k3 {
namespace chunk {

// A place in the chunks of all sequences that are not padding. It passes them once for each group of heads.
class Cursor {
 public:
  __aicore__ inline Cursor(const Sequences& first, const SlotTable& table, const ChunkKdaFwdTiling& tiling)
      : sequence_(first), table_(table), tiling_(tiling) {
    Skip(0);
  }

  __aicore__ inline void Skip(int64_t chunks) {
    chunk_ += chunks;
    while (!Done()) {
      const int64_t own = table_.IsPadding(Sequence()) ? 0 : Chunks();
      if (chunk_ < own) return;
      chunk_ -= own;
      sequence_.Next();
      if (sequence_.Done() && (firstHead_ += tiling_.groupHeads) < tiling_.kda.heads) sequence_.Restart();
    }
  }

  __aicore__ inline bool Done() const { return sequence_.Done(); }
  __aicore__ inline int64_t Sequence() const { return sequence_.Index(); }
  __aicore__ inline int64_t ChunksBefore() const { return chunk_; }
  __aicore__ inline int64_t ChunksLeft() const { return Chunks() - chunk_; }
  // `head` counts within the group.
  __aicore__ inline TokenRange Tokens(int32_t head, int64_t ahead = 0) const {
    return sequence_.Tokens(firstHead_ + head, (chunk_ + ahead) * kChunk, kChunk);
  }

 private:
  __aicore__ inline int64_t Chunks() const { return DivideUp<int64_t>(sequence_.Length(), kChunk); }

  Sequences sequence_;
  const SlotTable& table_;
  const ChunkKdaFwdTiling& tiling_;
  int64_t chunk_ = 0;
  int32_t firstHead_ = 0;
};

// An item is one chunk of one head, and has the number `chunk * heads + head`, where heads are those of a
// group. The preparation goes in steps, in each of which every vector core takes one item.
class Items {
 public:
  __aicore__ inline Items(const Cursor& first, const ChunkKdaFwdTiling& tiling)
      : heads(tiling.groupHeads),
        inStep(2 * GetBlockNum()),
        inWindow(tiling.windowChunks * heads),
        count(Chunks(first) * heads),
        steps(DivideUp(count, inStep)),
        windows(DivideUp(count, inWindow)) {}

  // The first sides fill up first.
  __aicore__ inline int32_t Of(int32_t core, uint32_t side, int32_t step) const {
    return step * inStep + side * GetBlockNum() + core;
  }
  __aicore__ inline bool Has(int32_t item) const { return item >= 0 && item < count; }
  // How many steps prepare that many windows, and how many windows hold the items of that many steps.
  __aicore__ inline int32_t StepsOf(int32_t windows) const {
    return Lesser(DivideUp(windows * inWindow, inStep), steps);
  }
  __aicore__ inline int32_t WindowsOf(int32_t steps) const {
    return Lesser(DivideUp(steps * inStep, inWindow), windows);
  }

  const int32_t heads, inStep, inWindow, count, steps, windows;

 private:
  __aicore__ static inline int32_t Chunks(Cursor cursor) {
    int32_t chunks = 0;
    for (; !cursor.Done(); cursor.Skip(cursor.ChunksLeft())) chunks += cursor.ChunksLeft();
    return chunks;
  }
};

// The tokens of items, for a caller that asks in ascending order.
class ItemTokens {
 public:
  __aicore__ inline ItemTokens(const Cursor& first, int32_t heads) : cursor_(first), heads_(heads) {}

  __aicore__ inline TokenRange operator()(int32_t item) {
    cursor_.Skip(item / heads_ - chunk_);
    chunk_ = item / heads_;
    return cursor_.Tokens(item % heads_);
  }

 private:
  Cursor cursor_;
  const int32_t heads_;
  int32_t chunk_ = 0;
};

// The chunks that are scanned between two barriers. Window -1 is empty.
class Window {
 public:
  __aicore__ inline Window(const Cursor& first, const ChunkKdaFwdTiling& tiling)
      : start(first), heads(tiling.groupHeads), mostChunks_(tiling.windowChunks) {}

  __aicore__ inline void Next() {
    start.Skip(chunks);
    ++index;
    chunks = longestRun = 0;
    for (Cursor cursor = start; !cursor.Done() && chunks < mostChunks_;) {
      const int32_t run = Lesser<int64_t>(cursor.ChunksLeft(), mostChunks_ - chunks);
      longestRun = Greater(longestRun, run);
      chunks += run;
      cursor.Skip(run);
    }
  }

  __aicore__ inline int32_t Item(int32_t chunk, int32_t head) const {
    return (index * mostChunks_ + chunk) * heads + head;
  }

  Cursor start;
  const int32_t heads;
  int32_t index = -1;
  int32_t chunks = 0;
  int32_t longestRun = 0;  // of one sequence's chunks

 private:
  const int32_t mostChunks_;
};

// A unit is some value channels of one head, over one sequence's chunks in the window. The cube cores take
// the units in turn, and this steps through one core's units, chunk by chunk.
class ScanCursor {
 public:
  __aicore__ inline ScanCursor(const Window& window, int32_t valueDim, int32_t core)
      : width(Width(window, valueDim)),
        window_(window),
        cursor_(window.start),
        parts_(valueDim / width),
        unit_(core) {
    FindUnit();
  }

  __aicore__ inline void Next() {
    if (++step_ == run_) NextUnit();
  }

  __aicore__ inline int32_t StepsLeft() const {
    int32_t steps = -step_;
    for (ScanCursor rest = *this; rest.Active(); rest.NextUnit()) steps += rest.run_;
    return steps;
  }

  __aicore__ inline bool Active() const { return firstChunk_ < window_.chunks; }
  __aicore__ inline bool AtFirstChunk() const { return step_ == 0; }
  __aicore__ inline bool AtLastChunk() const { return step_ + 1 == run_; }
  __aicore__ inline bool StartsSequence() const { return cursor_.ChunksBefore() == 0; }
  __aicore__ inline bool EndsSequence() const { return run_ == cursor_.ChunksLeft(); }
  __aicore__ inline int64_t Sequence() const { return cursor_.Sequence(); }
  __aicore__ inline int32_t Item() const { return window_.Item(firstChunk_ + step_, head_); }
  __aicore__ inline uint32_t FirstChannel() const { return (unit_ - head_ * parts_) * width; }
  // The unit's first row among the states of the group.
  __aicore__ inline uint32_t FirstRow() const { return unit_ * width; }
  // How many tokens of the sequence lie before the end of this chunk.
  __aicore__ inline int64_t Progress() const {
    return (cursor_.ChunksBefore() + step_) * kChunk + Tokens().count;
  }
  __aicore__ inline TokenRange Tokens() const { return cursor_.Tokens(head_, step_); }

  const uint32_t width;

 private:
  // What a step takes whatever its width, counted in channels.
  static constexpr int32_t kStepOverhead = 56;

  // Narrow units occupy more cores, but repeat more of the work. This picks the width that ends first.
  __aicore__ static inline uint32_t Width(const Window& window, int32_t valueDim) {
    const int32_t cores = GetBlockNum();
    int32_t best = 0, least = 0;
    for (int32_t width = kMaxWidth; width >= int32_t{kMinWidth}; width /= 2) {
      const int32_t units = window.heads * valueDim / width;
      const int32_t steps =
          Greater(DivideUp(units, cores) * window.longestRun, DivideUp(units * window.chunks, cores));
      const int32_t time = steps * (kStepOverhead + width);
      if (best != 0 && time >= least) continue;
      best = width;
      least = time;
    }
    return best;
  }

  __aicore__ inline void NextUnit() {
    step_ = 0;
    unit_ += GetBlockNum();
    FindUnit();
  }

  __aicore__ inline void FindUnit() {
    for (; Active(); unit_ -= window_.heads * parts_) {
      run_ = Lesser<int64_t>(cursor_.ChunksLeft(), window_.chunks - firstChunk_);
      if (unit_ < window_.heads * parts_) break;
      firstChunk_ += run_;
      cursor_.Skip(run_);
    }
    head_ = unit_ / parts_;
  }

  const Window& window_;
  Cursor cursor_;
  const int32_t parts_;
  int32_t unit_;  // among those of the sequence at the cursor
  int32_t head_;
  int32_t firstChunk_ = 0;
  int32_t run_ = 0;
  int32_t step_ = 0;
};

}  // namespace chunk
}  // namespace k3
