// The cube's part of replay on A3. It alone moves the states, and it multiplies in float32.
//
// In each round it serves one task of each of its two vector cores, which send it the operands:
//
//   P = X S^T                       goes back to them
//   S = S diag(decay) + U^T K       goes to the pool
//
// The products come first, so that the vector cores go on while S is stored and the next one is loaded.
//
// A fractal of float32 is 16 x 8. So a matrix in L1 is a run of columns, each 8 wide, and one such column is
// an operand as it lies.
//
// L1, in KiB: the states of two rounds 4 x 64, the operands of one 2 x 40.
#pragma once

#include "common/cube.h"
#include "common/flags.h"
#include "tasks.h"

namespace k3 {
namespace decode {

constexpr uint16_t kOperandsSent = 9, kProductsSent = 10;

// The first tasks go to different cubes, so that a small batch uses as many as it can.
__aicore__ inline Share SpreadOverCubes(Share share) {
  share.core = share.core % 2 * (share.cores / 2) + share.core / 2;
  return share;
}

__aicore__ inline GlobalTensor<float> MessageOf(const Addresses& at, const DecodeBatch& batch,
                                                uint32_t core) {
  return Global<float>(
      at.workspace)[core * (batch.staged ? ReplayMessage::kStagedEnd : ReplayMessage::kState)];
}

class StateCube {
 public:
  // `share` is that of the first of its vector cores.
  __aicore__ inline StateCube(const Addresses& at, const DecodeBatch& batch, const Share& share)
      : batch_(batch),
        tasks_{{at, batch, SpreadOverCubes(share)},
               {at, batch, SpreadOverCubes({share.core + 1, share.cores, share.firstHead, share.heads})}},
        messages_{MessageOf(at, batch, share.core), MessageOf(at, batch, share.core + 1)} {}

  __aicore__ inline void Run() {
    Round next = Next();
    if (!batch_.staged) LoadStates(next);
    for (int64_t left = tasks_[0].Rounds(); left > 0; --left) {
      const Round round = next;
      next = Next();
      Await(kOperandsSent);
      if (batch_.staged) LoadStates(round);
      LoadOperands(round);
      // Even without products, the answer must wait for this, since it lets the next operands come.
      SetFlag<HardEvent::MTE2_FIX>(0);
      if (!batch_.staged && left > 1) LoadStates(next);

      const Floats states = states_.Receive<float>(), operands = operands_.Receive<float>();
      for (uint32_t i = 0; i < 2; ++i) {
        if (round.Tokens(i) == 0) continue;
        Multiply(messages_[i][Message::kProducts], operands[i * kOperandFloats + Message::kRows],
                 2 * round.Tokens(i), states[i * kStateFloats]);
      }
      WaitFlag<HardEvent::MTE2_FIX>(0);
      SignalVectors(kProductsSent);
      for (uint32_t i = 0; i < 2; ++i) {
        if (round.Groups(i) == 0) continue;
        Fold(tasks_[i].State(round.tasks[i].source, round.tasks[i]), states[i * kStateFloats],
             operands[i * kOperandFloats], round.Groups(i));
      }
      states_.Release();
      operands_.Release();
    }
  }

 private:
  using Message = ReplayMessage;
  // A state passes in two tiles, each of which fills a slot of L0.
  static constexpr uint32_t kTileRows = kKeyDim / 2, kTileFloats = kTileRows * kKeyDim,
                            kStateFloats = 2 * kTileFloats;
  static constexpr uint32_t kDepth = kBlockFloats, kFractalFloats = kFractalSide * kDepth;
  static constexpr uint32_t kOperandFloats = Message::kProducts;

  using States = InL1<0, 2 * kStateFloats * sizeof(float), 2>;
  using Operands = InL1<States::kEnd, 2 * kOperandFloats * sizeof(float)>;
  using Lefts = Region<TPosition::A2, kL0ABytes, 0, kTileFloats * sizeof(float), 2>;
  using Rights = Region<TPosition::B2, kL0BBytes, 0, kTileFloats * sizeof(float), 2>;
  using Sums = Region<TPosition::CO1, kL0CBytes, 0, kTileFloats * sizeof(float), 4>;

  struct Round {
    Task tasks[2];

    __aicore__ inline uint32_t Tokens(uint32_t i) const { return tasks[i].live ? tasks[i].tokens.count : 0; }
    __aicore__ inline uint32_t Groups(uint32_t i) const {
      return tasks[i].live ? DivideUp(tasks[i].accepted, Message::kGroupRecords) : 0;
    }
  };

  struct Factors {
    Floats left, right;
  };

  __aicore__ inline Round Next() { return {{tasks_[0].Next(), tasks_[1].Next()}}; }

  // `rows` of 128, `stride` floats apart, as a matrix with room for `height`.
  __aicore__ static inline void LoadMatrix(const Floats& target, const GlobalTensor<float>& source,
                                           uint16_t rows, uint16_t stride, uint16_t height) {
    DataCopy(target, source, Nd2NzParams(1, rows, kKeyDim, 0, stride, height, 1, 0));
  }

  __aicore__ inline void LoadStates(const Round& round) {
    const Floats states = states_.Acquire<float>();
    for (uint32_t i = 0; i < 2; ++i) {
      const Task& task = round.tasks[i];
      if (!task.live) continue;
      const GlobalTensor<float> state =
          batch_.staged ? messages_[i][Message::kState] : As<float>(tasks_[i].State(task.source, task).data);
      const uint32_t stride = batch_.staged ? kKeyDim : batch_.rowStride;
      for (uint32_t row = 0; row < kKeyDim; row += kTileRows) {
        LoadMatrix(states[i * kStateFloats + row * kKeyDim], state[row * stride], kTileRows, stride,
                   kTileRows);
      }
    }
    states_.Publish();
  }

  __aicore__ inline void LoadOperands(const Round& round) {
    const Floats operands = operands_.Acquire<float>();
    for (uint32_t i = 0; i < 2; ++i) {
      const Floats message = operands[i * kOperandFloats];
      if (round.Groups(i) > 0)
        DataCopy(message, messages_[i], Message::kGroups + round.Groups(i) * Message::kGroupFloats);
      // L0A wants the fractals of 16 rows together.
      for (uint32_t row = 0; row < 2 * round.Tokens(i); row += kFractalSide) {
        const uint32_t at = Message::kRows + row * kKeyDim;
        LoadMatrix(message[at], messages_[i][at], Lesser(kFractalSide, 2 * round.Tokens(i) - row), kKeyDim,
                   kFractalSide);
      }
    }
    operands_.Publish();
  }

  // Takes a slot of L0A and one of L0B, until `factors_.Recycle()`.
  __aicore__ inline Factors LoadFactors(const Floats& a, uint32_t aFloats, const Floats& b,
                                        uint32_t bFloats) {
    const Factors factors{factors_.Acquire<float>(), Rights::Get(slot_)};
    slot_ ^= 1;
    LoadData(factors.left, a, LoadData2DParams(0, aFloats / kFractalFloats, 1, 0, 0, false, 0));
    LoadData(factors.right, b, LoadData2DParams(0, bFloats / kFractalFloats, 1, 0, 0, false, 0));
    factors_.HandOver();
    return factors;
  }

  // P = X S^T
  __aicore__ inline void Multiply(const GlobalTensor<float>& products, const Floats& x, uint32_t rows,
                                  const Floats& state) {
    const uint32_t height = DivideUp(rows, kFractalSide) * kFractalSide;
    const Floats sum = sums_.Acquire<float>();
    for (uint32_t row = 0; row < kKeyDim; row += kTileRows) {
      const Factors factors = LoadFactors(x, height * kKeyDim, state[row * kKeyDim], kTileFloats);
      Mmad(sum[row * height], factors.left, factors.right,
           MmadParams(rows, kTileRows, kKeyDim, 0, false, true));
      factors_.Recycle();
    }
    sums_.HandOver();
    Fixpipe<float, float, CFG_ROW_MAJOR>(products, sum,
                                         FixpipeParamsV220(kKeyDim, rows, height, kKeyDim, false));
    sums_.Recycle();
  }

  // S = U^T K + S diag(decay)
  __aicore__ inline void Fold(const GmRows& target, const Floats& state, const Floats& message,
                              uint32_t groups) {
    for (uint32_t row = 0; row < kKeyDim; row += kTileRows) {
      const Floats sum = sums_.Acquire<float>();
      for (uint32_t group = 0; group < groups; ++group) {
        const Floats keys = message[Message::kGroups + group * Message::kGroupFloats],
                     updates = keys[kKeyDim * kDepth];
        const Factors factors =
            LoadFactors(updates[row * kDepth], kTileRows * kDepth, keys, kKeyDim * kDepth);
        Mmad(sum, factors.left, factors.right, MmadParams(kTileRows, kKeyDim, kDepth, 0, false, group == 0));
        factors_.Recycle();
      }
      // Each column of S meets its own fractal of the diagonal. Two of them add to the same sums.
      const Factors factors =
          LoadFactors(state[row * kKeyDim], kTileFloats, message[Message::kDiagonal], kFractalSide * kKeyDim);
      for (uint32_t odd = 0; odd < 2; ++odd) {
        PipeBarrier<PIPE_M>();
        for (uint32_t c = odd; c < kKeyDim / kDepth; c += 2) {
          Mmad(sum[c / 2 * kTileRows * kFractalSide], factors.left[c * kTileRows * kDepth],
               factors.right[c * kFractalFloats],
               MmadParams(kTileRows, kFractalSide, kDepth, 0, false, false));
        }
      }
      factors_.Recycle();
      sums_.HandOver();
      if (batch_.elementBytes == sizeof(float)) {
        StoreSum<float>(target.Slice(row, kTileRows), sum, kTileRows, kKeyDim);
      } else {
        StoreSum<bfloat16_t>(target.Slice(row, kTileRows), sum, kTileRows, kKeyDim);
      }
      sums_.Recycle();
    }
  }

  const DecodeBatch& batch_;
  Tasks tasks_[2];
  const GlobalTensor<float> messages_[2];
  L1Queue<States> states_;
  L1Queue<Operands, States::kSlots> operands_;
  // One pair of events covers a slot of L0A and the same slot of L0B.
  Channel<Lefts, HardEvent::MTE1_M, HardEvent::M_MTE1, 0> factors_;
  Channel<Sums, HardEvent::M_FIX, HardEvent::FIX_M, 0> sums_;
  uint32_t slot_ = 0;
};

}  // namespace decode
}  // namespace k3
