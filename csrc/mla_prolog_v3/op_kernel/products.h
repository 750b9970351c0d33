// The cube core's one routine: tokens times a weight, tile by tile. It runs all three products.
#pragma once

#include "common/cube.h"
#include "tensors.h"

namespace k3 {
namespace prolog {

constexpr uint32_t kStepsInL1 = 3;
using WeightSlots = InL1<0, kWeightSlotBytes, kStepsInL1>;
using TokenSlots = InL1<WeightSlots::kEnd, kTokenSlotBytes, kStepsInL1>;
// A tile takes all of A3's L0C: smaller ones would overlap their stores, but ask more of L2 than it gives.
using WideCube = BasicCube<kL0CBytes / kSumBytes>;
static_assert(kOperandBytes <= WideCube::kMaxOperandBytes);

// One matrix stored by rows, or up to two in FRACTAL_NZ that stand side by side.
struct Weight {
  bool packed;
  GM_ADDR left;
  uint32_t leftColumns;
  GM_ADDR right;
};

struct Product {
  const MatmulTiling& tiling;
  GmRows tokens;
  uint32_t partStride;  // in a token's row, from one part's first element to the next one's
  Weight weight;
  GmRows sums;  // [token, part, width], of 32 bits or rounded to bfloat16
};

// Walks through this core's tiles, and down the depth of each.
class Step {
 public:
  __aicore__ inline explicit Step(const Product& product)
      : tiling_(product.tiling), tokens_(product.tokens.count), tile_(GetBlockIdx()) {
    Place();
  }

  __aicore__ inline bool Done() const { return row >= tokens_; }
  __aicore__ inline uint32_t Depth() const { return Lesser(tiling_.stepDepth, partDepth_ - k); }
  __aicore__ inline uint32_t PaddedRows() const { return DivideUp(rows, kFractalSide) * kFractalSide; }
  // The cube takes no single row, so a lone token is loaded twice.
  __aicore__ inline uint32_t Copies() const { return rows == 1 ? 2 : 1; }
  __aicore__ inline uint32_t Padding() const { return PaddedRows() - Copies() * rows; }
  __aicore__ inline bool EndsTile() const { return k + Depth() == partDepth_; }
  __aicore__ inline void Next() {
    k += Depth();
    if (k < partDepth_) return;
    tile_ += GetBlockNum();
    Place();
  }

  uint32_t row, rows;
  uint32_t column, columns;
  uint32_t part, k;

 private:
  __aicore__ inline void Place() {
    const uint32_t across = DivideUp(tiling_.width, tiling_.tileColumns);
    column = tile_ % across * tiling_.tileColumns;
    part = tile_ / across % tiling_.parts;
    row = tile_ / across / tiling_.parts * tiling_.tileRows;
    columns = Lesser(tiling_.tileColumns, tiling_.width - column);
    rows = Lesser(tiling_.tileRows, tokens_ - row);
    partDepth_ = Lesser(tiling_.partDepth, tiling_.depth - part * tiling_.partDepth);
    k = 0;
  }

  const MatmulTiling& tiling_;
  const uint32_t tokens_;
  uint32_t tile_;
  uint32_t partDepth_;
};

class Products {
 public:
  // Weights depend on no other core, so the memory can stay busy while this one waits for its tokens.
  __aicore__ inline void Prefetch(const Product& product) {
    for (Step step(product); !step.Done() && prefetched_ < kStepsInL1; step.Next()) {
      RequestWeights(product, step);
      ++prefetched_;
    }
  }

  // A step's products overflow the pipes' queues and hold up the scalar unit, so later loads go out before
  // them.
  __aicore__ inline void Run(const Product& product) {
    Step next(product);
    uint32_t requested = 0;
    for (Step step(product); !step.Done(); step.Next(), --requested) {
      for (; !next.Done() && requested < kStepsInL1; next.Next(), ++requested) {
        if (prefetched_ > 0) {
          --prefetched_;
        } else {
          RequestWeights(product, next);
        }
        RequestTokens(product, next);
      }
      if (IsInt8(product.tiling)) {
        Accumulate<int8_t>(step, product.tiling.cubeDepth);
      } else {
        Accumulate<bfloat16_t>(step, product.tiling.cubeDepth);
      }
      if (step.EndsTile()) Store(product, step);
    }
  }

 private:
  __aicore__ inline void RequestWeights(const Product& product, const Step& step) {
    const MatmulTiling& tiling = product.tiling;
    const Weight& weight = product.weight;
    const LocalTensor<bfloat16_t> slot = weights_.Acquire<bfloat16_t>();
    const uint32_t row = step.part * tiling.partDepth + step.k;
    if (weight.packed) {
      const uint32_t end = step.column + step.columns;
      const uint32_t boundary = Lesser(end, Greater(step.column, weight.leftColumns));
      LoadPacked(slot, weight.left, tiling, row, step.Depth(), step.column, boundary - step.column);
      LoadPacked(slot[(boundary - step.column) * tiling.elementBytes / kBf16 * step.Depth()], weight.right,
                 tiling, row, step.Depth(), boundary - weight.leftColumns, end - boundary);
    } else {
      const Bytes corner = Global(weight.left)[(uint64_t{row} * tiling.width + step.column) * kBf16];
      LoadMatrices(slot, {corner, step.Depth(), step.columns * kBf16, tiling.width * kBf16});
    }
    weights_.Publish();
  }

  // A column of fractals is one burst, with a block for each of the weight's rows.
  __aicore__ static inline void LoadPacked(const LocalTensor<bfloat16_t>& target, GM_ADDR weight,
                                           const MatmulTiling& tiling, uint32_t row, uint32_t rows,
                                           uint32_t column, uint32_t columns) {
    if (columns == 0) return;
    const uint32_t perBlock = kBlockBytes / tiling.elementBytes;
    const Bytes corner = Global(weight)[(uint64_t{column} / perBlock * tiling.depth + row) * kBlockBytes];
    DataCopy(target, As<bfloat16_t>(corner),
             DataCopyParams(columns / perBlock, rows, tiling.depth - rows, 0));
  }

  __aicore__ inline void RequestTokens(const Product& product, const Step& step) {
    const GmRows& source = product.tokens;
    const uint32_t elementBytes = product.tiling.elementBytes;
    const Bytes corner =
        source.data[step.row * source.stride + (step.part * product.partStride + step.k) * elementBytes];
    const uint32_t rows = step.PaddedRows();
    const uint32_t columns = step.Depth() * elementBytes / kBf16;
    const LocalTensor<bfloat16_t> slot = tokens_.Acquire<bfloat16_t>();
    DataCopy(slot, As<bfloat16_t>(corner),
             Nd2NzParams(step.Copies(), step.rows, columns, 0, source.stride / kBf16, rows, 1, kFractalSide));
    tokens_.Publish();
  }

  template <typename T>
  __aicore__ inline void Accumulate(const Step& step, uint32_t cubeDepth) {
    constexpr uint32_t kPerColumn = kBf16 / sizeof(T);
    const L1Matrix tokens =
        L1Matrix::Nz(tokens_.Receive<bfloat16_t>(), step.PaddedRows(), step.Depth() / kPerColumn);
    const L1Matrix weights =
        L1Matrix::Nz(weights_.Receive<bfloat16_t>(), step.Depth(), step.columns / kPerColumn);
    for (uint32_t k = 0; k < weights.rows; k += cubeDepth) {
      const uint32_t depth = Lesser(cubeDepth, weights.rows - k);
      const L1Matrix left = tokens.Columns(k / kPerColumn, depth / kPerColumn);
      if (step.k + k == 0) {
        cube_.Multiply<T>(left, weights.Rows(k, depth), step.Padding());
      } else {
        cube_.MultiplyAdd<T>(left, weights.Rows(k, depth));
      }
    }
    tokens_.Release();
    weights_.Release();
  }

  __aicore__ inline void Store(const Product& product, const Step& step) {
    const MatmulTiling& tiling = product.tiling;
    const uint32_t sumBytes = product.sums.bytes / (tiling.parts * tiling.width);
    const int64_t corner =
        step.row * product.sums.stride + (step.part * tiling.width + step.column) * sumBytes;
    const GmRows target{product.sums.data[corner], step.rows, step.columns * sumBytes, product.sums.stride};
    if (IsInt8(tiling)) {
      cube_.Store<int32_t, int32_t>(target);
    } else if (sumBytes == kFloat) {
      cube_.Store<float>(target);
    } else {
      cube_.Store<bfloat16_t>(target);
    }
    cube_.Finish();
  }

  WideCube cube_;
  L1Queue<WeightSlots> weights_;
  L1Queue<TokenSlots, kStepsInL1> tokens_;
  uint32_t prefetched_ = 0;
};

}  // namespace prolog
}  // namespace k3
