// Which lines are in L2, and so which transfers reach memory. L2 starts empty. What is written to a tensor
// goes on to memory at once; what is written to the workspace goes there only when it is evicted.
#pragma once

#include <utility>
#include <vector>

#include "constants.h"
#include "paged.h"
#include "program.h"

namespace twin::model {

// In lines.
struct Traffic {
  uint64_t touched = 0, fetched = 0, writtenOut = 0;
};

class L2 {
 public:
  L2(const Program& program, uint64_t bytes)
      : capacity_(bytes / kLineBytes),
        firstOfWorkspace_((program.workspaceBegin + kLineBytes - 1) / kLineBytes),
        lines_(program.end / kLineBytes + 1) {}

  Traffic Serve(const Access& access) {
    Traffic traffic;
    access.ForEachRun([&](uint64_t address, uint64_t bytes) {
      for (uint64_t line = address / kLineBytes; line * kLineBytes < address + bytes; ++line) {
        Touch(line, access.write, traffic);
      }
    });
    return traffic;
  }

 private:
  enum : uint8_t { kPresent = 1, kUsedAgain = 2, kWritten = 4 };

  void Touch(uint64_t line, bool write, Traffic& traffic) {
    ++traffic.touched;
    if (lines_[line]) {
      lines_[line] |= kUsedAgain;
    } else {
      Admit(line, traffic);
      traffic.fetched += !write;
    }
    if (!write || lines_[line] & kWritten) return;
    lines_[line] |= kWritten;
    traffic.writtenOut += line < firstOfWorkspace_;
  }

  // The clock algorithm, which is close to evicting the least recently used.
  void Admit(uint64_t line, Traffic& traffic) {
    lines_[line] = kPresent;
    if (ring_.size() < capacity_) return ring_.push_back(line);
    for (; lines_[ring_[hand_]] & kUsedAgain; hand_ = (hand_ + 1) % capacity_) {
      lines_[ring_[hand_]] &= ~kUsedAgain;
    }
    const uint64_t evicted = std::exchange(ring_[hand_], line);
    traffic.writtenOut += evicted >= firstOfWorkspace_ && lines_[evicted] & kWritten;
    lines_[evicted] = 0;
    hand_ = (hand_ + 1) % capacity_;
  }

  const uint64_t capacity_, firstOfWorkspace_;
  Paged<uint8_t> lines_;
  std::vector<uint64_t> ring_;
  uint64_t hand_ = 0;
};

}  // namespace twin::model
