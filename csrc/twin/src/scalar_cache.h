// The scalar unit reaches global memory through its core's data cache, which nothing keeps coherent with the
// transfer engines or with other cores. This notes what each cache may hold, and when it was refreshed.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "shadow.h"

namespace twin {

using Clock = std::vector<Ticket>;

inline void Join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

class ScalarCache {
 public:
  static constexpr uint64_t kLineBytes = 64;

  void Load(uint64_t address, Ticket ticket) {
    Ticket& first = lines_[address / kLineBytes].loaded;
    if (first == 0) first = ticket;
  }
  void Store(uint64_t address, Ticket ticket) { lines_[address / kLineBytes].stores.push_back(ticket); }

  // Empties one line or all, at a time when all of `clock` was done. Returns the stores that it writes back.
  std::vector<Ticket> Refresh(std::optional<uint64_t> address, const Clock& clock) {
    if (address) return std::exchange(lines_[*address / kLineBytes], {0, {}, clock}).stores;
    std::vector<Ticket> stores;
    for (const auto& [_, line] : std::exchange(lines_, {})) {
      stores.insert(stores.end(), line.stores.begin(), line.stores.end());
    }
    refreshed_ = clock;
    return stores;
  }

  // Whether the line was refreshed after `agent` had finished `write`.
  bool RefreshedAfter(uint64_t address, uint32_t agent, Ticket write) {
    const Clock& own = lines_[address / kLineBytes].refreshed;
    const Clock& clock = own.empty() ? refreshed_ : own;
    return !clock.empty() && write <= clock[agent];
  }
  bool LoadedBefore(uint64_t address, Ticket ticket) {
    const Ticket first = lines_[address / kLineBytes].loaded;
    return first != 0 && first < ticket;
  }

 private:
  struct Line {
    Ticket loaded = 0;
    std::vector<Ticket> stores;
    Clock refreshed;
  };

  std::unordered_map<uint64_t, Line> lines_;
  Clock refreshed_;
};

}  // namespace twin
