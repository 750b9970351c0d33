// Who works on what. Every core walks the offsets itself and comes to the same answer.
#pragma once

#include "chunk_kda_fwd_tiling.h"
#include "common/kda_inputs.h"
#include "common/sequences.h"
#include "common/slot_table.h"

namespace k3 {
namespace chunk {

// A place in the chunks of all sequences that are not padding.
class Cursor {
 public:
  __aicore__ inline Cursor(const Sequences& first, const SlotTable& table) : sequence_(first), table_(table) {
    Skip(0);
  }

  __aicore__ inline void Skip(int64_t chunks) {
    chunk_ += chunks;
    for (; !Done(); sequence_.Next()) {
      const int64_t own = table_.IsPadding(Sequence()) ? 0 : Chunks();
      if (chunk_ < own) return;
      chunk_ -= own;
    }
  }

  __aicore__ inline bool Done() const { return sequence_.Done(); }
  __aicore__ inline int64_t Sequence() const { return sequence_.Index(); }
  __aicore__ inline int64_t ChunksBefore() const { return chunk_; }
  __aicore__ inline int64_t ChunksLeft() const { return Chunks() - chunk_; }
  __aicore__ inline TokenRange Tokens(int32_t head, int64_t ahead = 0) const {
    return sequence_.Tokens(head, (chunk_ + ahead) * kChunk, kChunk);
  }

 private:
  __aicore__ inline int64_t Chunks() const { return DivideUp<int64_t>(sequence_.Length(), kChunk); }

  Sequences sequence_;
  const SlotTable& table_;
  int64_t chunk_ = 0;
};

// As many consecutive chunks as the workspace has packs for. Item `chunk * heads + head` is one pack.
class Window {
 public:
  __aicore__ inline Window(const Cursor& first, const ChunkKdaFwdTiling& tiling)
      : start(first), tiling_(tiling) {
    Measure();
  }

  __aicore__ inline void Next() {
    start.Skip(chunks);
    ++index;
    Measure();
  }

  // The item of a vector core in a step of the preparation. The first sides fill up first.
  __aicore__ inline int64_t Item(int64_t core, uint32_t side, int64_t step) const {
    return (step * 2 + side) * GetBlockNum() + core;
  }
  __aicore__ inline bool Has(int64_t item) const { return item < chunks * tiling_.kda.heads; }

  Cursor start;
  int64_t index = 0;
  int64_t chunks;
  uint32_t width;  // value channels in a unit of the scan
  uint32_t scans;

 private:
  __aicore__ inline void Measure() {
    int64_t longest = 1;
    chunks = 0;
    for (Cursor cursor = start; !cursor.Done() && chunks < tiling_.windowChunks;) {
      const int64_t run = Lesser(cursor.ChunksLeft(), tiling_.windowChunks - chunks);
      longest = Greater(longest, run);
      chunks += run;
      cursor.Skip(run);
    }
    // Narrow units load the same packs more often, so split only until every core has work.
    const int64_t channels = chunks * tiling_.kda.heads * tiling_.kda.valueDim;
    width = kMaxWidth;
    while (width > kMinWidth && channels / width < longest * GetBlockNum()) width /= 2;
    // Four units for each core go two by two, and not three and then one.
    scans = DivideUp(channels / width, longest * GetBlockNum()) == 4 ? 2 : kMaxScans;
  }

  const ChunkKdaFwdTiling& tiling_;
};

// A unit is some value channels of one head, over one sequence's chunks in the window. A scan steps through
// its share of the units, chunk by chunk.
class ChunkScan {
 public:
  __aicore__ inline ChunkScan(const Window& window, const KdaArguments& kda, int64_t core, uint32_t scanIndex)
      : index(scanIndex),
        window_(window),
        cursor_(window.start),
        heads_(kda.heads),
        parts_(kda.valueDim / window.width),
        unit_(scanIndex * GetBlockNum() + core),
        firstChunk_(scanIndex < window.scans ? 0 : window.chunks) {
    FindUnit();
  }

  __aicore__ inline void Next() {
    if (++step_ < Run()) return;
    step_ = 0;
    unit_ += window_.scans * GetBlockNum();
    FindUnit();
  }

  __aicore__ inline bool Active() const { return firstChunk_ < window_.chunks; }
  __aicore__ inline bool AtLastChunk() const { return step_ + 1 == Run(); }
  __aicore__ inline bool StartsSequence() const { return cursor_.ChunksBefore() == 0; }
  __aicore__ inline bool EndsSequence() const { return Run() == cursor_.ChunksLeft(); }
  __aicore__ inline int64_t Sequence() const { return cursor_.Sequence(); }
  __aicore__ inline int32_t Head() const { return unit_ / parts_; }
  __aicore__ inline uint32_t FirstChannel() const { return unit_ % parts_ * window_.width; }
  __aicore__ inline int64_t Item() const { return (firstChunk_ + step_) * heads_ + Head(); }
  // How many tokens of the sequence lie before the end of this chunk.
  __aicore__ inline int64_t Progress() const {
    return (cursor_.ChunksBefore() + step_) * kChunk + Tokens().count;
  }
  __aicore__ inline TokenRange Tokens() const { return cursor_.Tokens(Head(), step_); }

  const uint32_t index;

 private:
  __aicore__ inline int64_t Run() const { return Lesser(cursor_.ChunksLeft(), window_.chunks - firstChunk_); }

  __aicore__ inline void FindUnit() {
    for (; Active() && unit_ >= heads_ * parts_; unit_ -= heads_ * parts_) {
      const int64_t run = Run();
      firstChunk_ += run;
      cursor_.Skip(run);
    }
  }

  const Window& window_;
  Cursor cursor_;
  const int64_t heads_;
  const int64_t parts_;
  int64_t unit_;  // among those of the sequence at the cursor
  int64_t firstChunk_;
  int64_t step_ = 0;
};

// A core's scans, which take turns.
class ChunkScans {
 public:
  __aicore__ inline ChunkScans(const Window& window, const KdaArguments& kda, int64_t core)
      : scans_{{window, kda, core, 0}, {window, kda, core, 1}, {window, kda, core, 2}} {}

  __aicore__ inline const ChunkScan& operator[](uint32_t i) const { return scans_[i]; }

  // Null once all are done.
  __aicore__ inline ChunkScan* Turn() {
    for (uint32_t i = 0; i < kMaxScans; ++i) {
      turn_ = (turn_ + 1) % kMaxScans;
      if (scans_[turn_].Active()) return &scans_[turn_];
    }
    return nullptr;
  }

 private:
  ChunkScan scans_[kMaxScans];
  uint32_t turn_ = kMaxScans - 1;
};

}  // namespace chunk
}  // namespace k3
