// Walks the experts' groups of rows, reading their counts on the device.
#pragma once

#include "common/global.h"

namespace k3 {

// A count is taken as no less than zero and no more than the rows left, so no group leaves the tensor.
class Groups {
 public:
  // With no `groups` there are no counts either, and all rows are in group 0.
  __aicore__ inline Groups(GM_ADDR counts, int64_t groups, int64_t rows)
      : counts_(Global<int64_t>(counts)), groups_(groups), rows_(rows), end_(groups > 0 ? 0 : rows) {}

  // Moves on to the group that holds `row`, or else to the last one. Returns where that group ends.
  __aicore__ inline int64_t Seek(int64_t row) {
    while (end_ <= row && seen_ < groups_) {
      end_ += Lesser(Greater<int64_t>(counts_.GetValue(seen_++), 0), rows_ - end_);
    }
    return end_;
  }

  __aicore__ inline int64_t Index() const { return Greater<int64_t>(seen_ - 1, 0); }

 private:
  GlobalTensor<int64_t> counts_;
  int64_t groups_;
  int64_t rows_;
  int64_t end_;
  int64_t seen_ = 0;
};

}  // namespace k3
