// Walks the sequences of a batch, reading their offsets on the device.
#pragma once

#include "common/global.h"

namespace k3 {

// An offset counts as no less than the one before it and no more than the token count. So sequences never
// overlap or leave the tensor, whatever a replayed graph left behind the live rows.
class Sequences {
 public:
  __aicore__ inline Sequences(GM_ADDR offsets, const Packing& packing)
      : offsets_(Global<int32_t>(offsets)), packing_(packing), end_(packing.tokens) {
    Restart();
  }

  __aicore__ inline void Restart() {
    index_ = 0;
    if (packing_.hasOffsets) {
      start_ = Offset(0, 0);
      end_ = Offset(1, start_);
    }
  }

  __aicore__ inline void Next() {
    ++index_;
    if (packing_.hasOffsets && !Done()) {
      start_ = end_;
      end_ = Offset(index_ + 1, start_);
    }
  }

  __aicore__ inline bool Done() const { return index_ == packing_.sequences; }
  __aicore__ inline int64_t Index() const { return index_; }
  __aicore__ inline int64_t Start() const { return start_; }
  __aicore__ inline int64_t Length() const { return end_ - start_; }

  // At most `limit` tokens, from token `first` of this sequence.
  __aicore__ inline TokenRange Tokens(int32_t head, int64_t first, int64_t limit) const {
    return Range(start_ + first, Lesser(end_, start_ + first + limit), head);
  }

  // Zeroes the output of the tokens before the first sequence and after the last, and of a padding sequence.
  template <typename OutQueue>
  __aicore__ inline void ZeroUnused(OutQueue& outQueue, const TokenTensor& out, bool padding, int32_t head,
                                    uint32_t width, uint32_t firstColumn = 0) const {
    const int64_t from = index_ == 0 ? 0 : start_;
    const int64_t to = index_ + 1 == packing_.sequences ? packing_.tokens : end_;
    if (from < start_) outQueue.StoreZeros(out.Rows(Range(from, start_, head), width, firstColumn));
    const int64_t unused = padding ? start_ : end_;
    if (unused < to) outQueue.StoreZeros(out.Rows(Range(unused, to, head), width, firstColumn));
  }

 private:
  __aicore__ inline int64_t Offset(int64_t index, int64_t floor) const {
    return Lesser(Greater<int64_t>(offsets_.GetValue(index), floor), packing_.tokens);
  }

  __aicore__ inline TokenRange Range(int64_t from, int64_t to, int32_t head) const {
    return {packing_.hasOffsets ? 0 : index_, from, static_cast<uint32_t>(to - from), head};
  }

  GlobalTensor<int32_t> offsets_;
  const Packing& packing_;
  int64_t index_ = 0;
  int64_t start_ = 0;
  int64_t end_;
};

}  // namespace k3
