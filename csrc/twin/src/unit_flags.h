// Unit flags, by which Mmad and Fixpipe hand L0C to each other block by block, with no event.
//
// Mmad waits until a block's flag is clear, and Fixpipe until it is set. With kFlip, each then changes it.
#pragma once

#include <vector>

#include "observer.h"

namespace twin {

// The Mmad's last access is its sum, and the Fixpipe's first.
inline const Access& SumOf(const Instruction& instruction) {
  return instruction.pipe == Pipe::kM ? instruction.accesses.back() : instruction.accesses.front();
}

// For an observer: what it has noted of the instructions that last flipped the flags of one core.
template <typename Note>
class Handovers {
 public:
  void Add(const Instruction& instruction, Note note) {
    const Access& sum = SumOf(instruction);
    std::erase_if(entries_,
                  [&](const Entry& each) { return each.pipe == instruction.pipe && each.Meets(sum); });
    entries_.push_back({instruction.pipe, sum.view.address, sum.End(), std::move(note)});
  }

  // Visits the notes of the other pipe's instructions that this one waits for.
  template <typename Visit>
  void ForEachAwaited(const Instruction& instruction, Visit visit) const {
    for (const Entry& each : entries_) {
      if (each.pipe != instruction.pipe && each.Meets(SumOf(instruction))) visit(each.note);
    }
  }

 private:
  struct Entry {
    bool Meets(const Access& sum) const { return begin < sum.End() && sum.view.address < end; }

    Pipe pipe;
    uint64_t begin, end;
    Note note;
  };

  std::vector<Entry> entries_;
};

}  // namespace twin
