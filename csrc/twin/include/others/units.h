// What only other people's kernels ask of the twin.
#pragma once

#include "twin/units.h"

#pragma GCC visibility push(default)
namespace twin {

// The running core's TPipe.
void*& CoreAllocator();
// The reserved events are for a TPipe to hand out.
void AllowReservedEvents();
// Notes that a LocalMemAllocator begins or ends.
void ClaimMemory(const Call& call, Space space, bool claims);
// Lets an event that is set be set once more. Each wait then takes the older of the two sets.
void CountEventTwice(Pipe from, Pipe to, int32_t id);
uint32_t Capacity(Space space);
// Copy in counter mode, with no stride between the source's blocks: block i fills row i of the target.
void SpreadBlocks(const Call& call, const View& target, const View& source, uint32_t rows, uint32_t rowBytes);

}  // namespace twin
#pragma GCC visibility pop
