// Vector stage 3, its half of the scan: S = S * decay + delta in float32, and a bfloat16 copy for the cube.
// Each vector core keeps half of the rows of each scan's state.
#pragma once

#include "schedule.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

class StateStage {
 public:
  __aicore__ inline StateStage(VectorPorts& ports, const SlotTable& table, const Workspace& workspace,
                               const Window& window, uint32_t side)
      : ports_(ports),
        table_(table),
        workspace_(workspace),
        window_(window),
        rows_(window.width / 2),
        first_(side * rows_) {
    for (uint32_t slot = 0; slot < Deltas::kSlots; ++slot) SignalCube<PIPE_V>(kDeltaTaken);
  }

  // Starts the scan's next unit, if it has one.
  __aicore__ inline void Begin(const ChunkScan& scan) {
    if (!scan.Active()) return;
    if (!scan.StartsSequence()) {
      ports_.inQueue.Load(State(scan), Carried(scan, window_.index), sizeof(float));
    } else if (table_.Resumes(scan.Sequence())) {
      ports_.inQueue.Load(State(scan), Pooled(scan), table_.pool.ElementBytes());
    } else {
      Duplicate(State(scan), 0.0f, rows_ * kKeyDim);
    }
    Barrier();
    Publish(scan);
  }

  __aicore__ inline void Step(ChunkScan& scan) {
    const Floats state = State(scan);
    ports_.inQueue.Request(Dense(workspace_.Pack(scan.Item())[kPackDecay], kRowBytes));
    MulByRow(state, state, ports_.inQueue.Receive<float>(), rows_);
    ports_.inQueue.Release();
    Barrier();

    AddDelta(scan);
    Barrier();

    const int64_t checkpoint = table_.CheckpointSlot(scan.Sequence());
    if (table_.pool.Holds(checkpoint) && table_.Checkpoint(scan.Sequence()) == scan.Progress()) {
      ports_.outQueue.Store(Pooled(scan, checkpoint), state, table_.pool.ElementBytes());
    }
    if (!scan.AtLastChunk()) {
      Publish(scan);
      scan.Next();
      return;
    }
    if (scan.EndsSequence()) {
      ports_.outQueue.Store(Pooled(scan), state, table_.pool.ElementBytes());
    } else {
      ports_.outQueue.Store(Carried(scan, window_.index + 1), state, sizeof(float));
    }
    Barrier();
    scan.Next();
    Begin(scan);
  }

 private:
  static_assert(kMaxScans == 3 && kMaxWidth / 2 <= kChunk, "each scan's half state takes one tile");

  __aicore__ static inline Floats State(const ChunkScan& scan) {
    return scan.index == 0 ? TileQ::Get() : scan.index == 1 ? TileK::Get() : TileD::Get();
  }

  __aicore__ inline void AddDelta(const ChunkScan& scan) {
    const Floats state = State(scan);
    if constexpr (kCubeWritesUb) {
      Await<PIPE_V>(kDeltaReady + scan.index);
      Add(state, state, Deltas::Get(deltas_++ % 2), rows_ * kKeyDim);
      SignalCube<PIPE_V>(kDeltaTaken);
    } else {
      Await(kDeltaReady + scan.index);
      const uint32_t step = Lesser(rows_, In::kBytes / kRowBytes);
      for (uint32_t row = 0; row < rows_; row += step) {
        ports_.inQueue.Request(workspace_.Delta(scan.index, window_.width).Slice(first_ + row, step));
        Add(state[row * kKeyDim], state[row * kKeyDim], ports_.inQueue.Receive<float>(), step * kKeyDim);
        ports_.inQueue.Release();
      }
    }
  }

  __aicore__ inline GmRows Pooled(const ChunkScan& scan, int64_t slot) const {
    return table_.pool.Rows(slot, scan.Head(), scan.FirstChannel() + first_, rows_);
  }
  __aicore__ inline GmRows Pooled(const ChunkScan& scan) const {
    return Pooled(scan, table_.Slot(scan.Sequence()));
  }
  __aicore__ inline GmRows Carried(const ChunkScan& scan, int64_t window) const {
    return workspace_.Carry(window, scan.Head(), scan.FirstChannel() + first_, rows_);
  }

  __aicore__ inline void Publish(const ChunkScan& scan) {
    const GmRows half = workspace_.State(scan.index, window_.width).Slice(first_, rows_);
    ports_.outQueue.Store(half, State(scan), sizeof(bfloat16_t));
    SignalCube(kStateReady + scan.index);
    Barrier();
  }

  VectorPorts& ports_;
  const SlotTable& table_;
  const Workspace& workspace_;
  const Window& window_;
  const uint32_t rows_;
  const uint32_t first_;
  uint32_t deltas_ = 0;
};

}  // namespace chunk
}  // namespace k3
