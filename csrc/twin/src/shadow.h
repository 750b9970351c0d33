// For each byte of a memory, the instruction that last wrote it and those that have read it since.
#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <vector>

namespace twin {

// Instructions are numbered from 1, in the order that they were issued.
using Ticket = uint32_t;

struct AccessRecord {
  Ticket writer = 0;
  // Whether the writer left a value that may be used.
  bool defined = false;
  std::vector<Ticket> readers;
};

class Shadow {
 public:
  explicit Shadow(std::pmr::memory_resource* pool) : pieces_(pool) {}

  // Calls `visit(address, bytes, record)` for each piece of the range that has one record.
  template <typename Visit>
  void Read(uint64_t begin, uint64_t end, Visit visit) {
    for (auto piece = SplitAt(begin); piece->first < end;) {
      const auto next = EndAt(piece, end);
      visit(piece->first, next->first - piece->first, piece->second);
      piece = next;
    }
  }

  // Calls `visit(address, record)` likewise, and then the range has one record, which starts with `writer`.
  template <typename Visit>
  void Write(uint64_t begin, uint64_t end, Ticket writer, bool defined, Visit visit) {
    const auto first = SplitAt(begin);
    auto next = EndAt(first, end);
    visit(begin, first->second);
    for (; next->first < end; next = pieces_.erase(next)) {
      EndAt(next, end);
      visit(next->first, next->second);
    }
    first->second.writer = writer;
    first->second.defined = defined;
    first->second.readers.clear();
  }

  // The first byte of the range that has no writer, and how many have none.
  std::pair<uint64_t, uint64_t> Unwritten(uint64_t begin, uint64_t end) {
    uint64_t first = end, bytes = 0;
    const auto last = SplitAt(end);
    for (auto piece = SplitAt(begin); piece != last; ++piece) {
      if (piece->second.writer != 0) continue;
      first = std::min(first, piece->first);
      bytes += std::next(piece)->first - piece->first;
    }
    return {first, bytes};
  }

 private:
  // A piece reaches from its key to the next.
  using Pieces = std::pmr::map<uint64_t, AccessRecord>;

  Pieces::iterator SplitAt(uint64_t address) {
    if (pieces_.empty()) pieces_ = {{0, {}}, {UINT64_MAX, {}}};
    const auto after = pieces_.upper_bound(address), piece = std::prev(after);
    return piece->first == address ? piece : pieces_.emplace_hint(after, address, piece->second);
  }

  // Splits `piece` if it passes `end`, and returns the piece after it.
  Pieces::iterator EndAt(Pieces::iterator piece, uint64_t end) {
    const auto next = std::next(piece);
    return next->first <= end ? next : pieces_.emplace_hint(next, end, piece->second);
  }

  Pieces pieces_;
};

}  // namespace twin
