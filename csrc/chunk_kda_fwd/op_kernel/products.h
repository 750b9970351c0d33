// The cube's part of the preparation. In each step it scores that step's items, and joins and folds those of
// the step before. Each is an item of one of the two vector cores, and the second may be missing.
#pragma once

#include "fold.h"
#include "join.h"
#include "schedule.h"
#include "score.h"

namespace k3 {
namespace chunk {

class Products {
 public:
  __aicore__ inline Products(CubePorts& ports, const Workspace& workspace, const Items& items,
                             const GateArguments& gate, int32_t core)
      : ports_(ports),
        workspace_(workspace),
        items_(items),
        score_(ports, gate),
        core_(core),
        folds_(!UsesRegisters(gate)) {
    folds_ ? RequestOperands(0) : ScoreInPlace(0);
  }

  // What Run needs of the step before.
  __aicore__ inline void Prefetch(int32_t step) {
    if (!folds_ || step == 0 || step > items_.steps) return;
    Await(kSolved);
    if (Sides(step - 1) == 0) return;
    ports_.squares.Acquire<bfloat16_t>();
    for (uint32_t square = 0; square < 2; ++square) {
      for (uint32_t side = 0; side < Sides(step - 1); ++side) {
        const Bytes solved = workspace_.Staging(side, step - 1)[kStagingSolved + square * kSplitSquareBytes];
        DataCopy(Square(square, side, 1).data, As<bfloat16_t>(solved), 2 * kSquareFloats);
      }
    }
    ports_.squares.Publish();
  }

  // Afterwards, the packs of the step before are complete.
  __aicore__ inline void Run(int32_t step) {
    if (step > items_.steps) return;
    if (!folds_) return ScoreInPlace(step + 1);
    const uint32_t solved = Sides(step - 1);
    Join join(ports_, solved);
    Fold fold(ports_, solved, Pack(0, step - 1), Pack(1, step - 1));

    // Score's blocks run while the squares load, and while Join waits for its own results.
    Halves operands;
    for (uint32_t turn = 0; turn < kJoinLag + Join::kPhases; ++turn) {
      if (const uint32_t side = turn / kBlocks, block = turn % kBlocks; side < Sides(step)) {
        if (block == 0) operands = ports_.operands.Receive<bfloat16_t>();
        score_.Run(block, operands, workspace_.Staging(side, step), ports_.sums[1]);
        if (block + 1 == kBlocks) ports_.operands.Release();
      }
      if (turn + 1 == kBlocks && solved > 0) fold.Request();
      if (turn + 1 == 2 * kBlocks && step < items_.steps) SignalVectors(kScoresReady);
      if (turn >= kJoinLag && solved > 0) join.Run(turn - kJoinLag);
      if (turn >= 2 * kBlocks && turn < 2 * kBlocks + 2 && solved > 0) fold.Preload(turn - 2 * kBlocks);
    }
    // The wait for the next operands stops the scalar unit, so the cube gets its longest products first.
    if (solved > 0) fold.Begin();
    RequestOperands(step + 1);
    if (solved > 0) fold.Finish();
  }

 private:
  static constexpr uint32_t kJoinLag = 2;

  // The registers have written the operands to L1 themselves. Before, they have solved the step two back.
  __aicore__ inline void ScoreInPlace(int32_t step) {
    Await<PIPE_S>(kOperandsReady);
    for (uint32_t side = 0; side < Sides(step); ++side) {
      for (uint32_t block = 0; block < kBlocks; ++block)
        score_.Run(block, Operands::Get<bfloat16_t>(side), workspace_.Staging(side, step), ports_.sums[side]);
    }
    if (step + 1 < items_.steps) SignalVectors<PIPE_MTE1>(kOperandsUsed);
    if (step < items_.steps) SignalVectors(kScoresReady);
  }

  __aicore__ inline void RequestOperands(int32_t step) {
    if (step < items_.steps) Await(kOperandsReady);
    for (uint32_t side = 0; side < Sides(step); ++side) score_.Request(workspace_.Staging(side, step));
  }

  __aicore__ inline uint32_t Sides(int32_t step) const {
    return items_.Has(items_.Of(core_, 0, step)) + items_.Has(items_.Of(core_, 1, step));
  }
  __aicore__ inline Bytes Pack(uint32_t side, int32_t step) const {
    return workspace_.Pack(items_.Of(core_, side, Greater(step, 0)));
  }

  CubePorts& ports_;
  const Workspace& workspace_;
  const Items& items_;
  Score score_;
  const int32_t core_;
  const bool folds_;
};

}  // namespace chunk
}  // namespace k3
