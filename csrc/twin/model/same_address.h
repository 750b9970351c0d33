// Cores that read or write within the same 512 bytes of global memory are served one after another.
#pragma once

#include "constants.h"
#include "paged.h"
#include "program.h"

namespace twin::model {

class SameAddressQueues {
 public:
  explicit SameAddressQueues(const Program& program) : queues_(program.end / kSameAddressBytes + 1) {}

  // When an access that `core` asks for at `time` has had its turn of `cycles` at every address.
  double Join(const Access& access, uint16_t core, double time, uint64_t cycles) {
    const uint64_t now = time;
    uint64_t latest = now;
    access.ForEachRun([&](uint64_t address, uint64_t bytes) {
      for (uint64_t at = address / kSameAddressBytes; at * kSameAddressBytes < address + bytes; ++at) {
        Queue& queue = queues_[at];
        // A core does not wait for itself.
        const uint64_t free = queue.free, turn = queue.last == core ? now : std::max(now, free);
        queue = {std::max(free, turn + cycles), core};
        latest = std::max(latest, turn);
      }
    });
    return std::max<double>(time, latest);
  }

 private:
  struct Queue {
    uint64_t free : 48, last : 16;
  };

  Paged<Queue> queues_;
};

}  // namespace twin::model
