// Tokens times a weight on the cube cores. With few tokens, it runs as fast as the memory gives the weight.
//
// Each cube takes tiles of the result, and goes down the depth of each in steps. A step's weights and tokens
// lie together in L1, which is one ring of steps. Weights depend on no other core, so they are requested as
// far ahead as the ring has room: before the tokens exist, and while an earlier product still runs.
//
//   MatmulCube cube;
//   cube.Prefetch(a, b);  // the weights of a, and then of b
//   Await(kTokensReady);
//   cube.Run(a, b);       // multiplies a, and goes on to prefetch b
//   cube.Run(b);
//
// Products run in the order in which they were prefetched. A MatmulCube owns all of L1 and L0, and the events
// between the cube's pipes.
#pragma once

#include "common/cube.h"
#include "common/matmul_tiling.h"

namespace k3 {

__aicore__ inline bool IsInt8(const MatmulTiling& tiling) { return tiling.elementBytes == 1; }

// Walks through the tiles of one cube. A vector core can so find the sums of its own.
class MatmulTile {
 public:
  __aicore__ inline MatmulTile(const MatmulTiling& tiling, uint32_t tokens, uint32_t cube)
      : tiling_(tiling), tokens_(tokens), index_(cube - tiling.firstCube) {
    if (index_ < tiling.cubes) Place();
  }

  __aicore__ inline bool Done() const { return rows == 0; }
  __aicore__ inline void Next() {
    index_ += tiling_.cubes;
    Place();
  }

  uint32_t row = 0, rows = 0;
  uint32_t column = 0, columns = 0;
  uint32_t part = 0;

 private:
  __aicore__ inline void Place() {
    const uint32_t across = DivideUp<uint32_t>(tiling_.width, tiling_.tileColumns);
    column = index_ % across * tiling_.tileColumns;
    part = index_ / across % tiling_.parts;
    row = index_ / across / tiling_.parts * tiling_.tileRows;
    columns = Lesser<uint32_t>(tiling_.tileColumns, tiling_.width - column);
    rows = row < tokens_ ? Lesser<uint32_t>(tiling_.tileRows, tokens_ - row) : 0;
  }

  const MatmulTiling& tiling_;
  const uint32_t tokens_;
  uint32_t index_;
};

// Walks through this cube's tiles, and down the depth of each.
class MatmulStep {
 public:
  __aicore__ inline MatmulStep(const MatmulTiling& tiling, uint32_t tokens)
      : tile(tiling, tokens, GetBlockIdx()), tiling_(tiling) {
    Place();
  }

  __aicore__ inline bool Done() const { return tile.Done(); }
  __aicore__ inline bool StartsTile() const { return index_ == 0; }
  __aicore__ inline bool EndsTile() const { return index_ == last_; }
  __aicore__ inline void Next() {
    if (index_++ == last_) {
      index_ = 0;
      tile.Next();
    }
    Place();
  }

  __aicore__ inline uint32_t PaddedRows() const { return DivideUp(tile.rows, kFractalSide) * kFractalSide; }
  __aicore__ inline uint32_t PaddedColumns() const {
    return DivideUp(tile.columns, kFractalSide) * kFractalSide;
  }
  // The cube takes no single row, so a lone token is loaded twice.
  __aicore__ inline uint32_t Copies() const { return tile.rows == 1 ? 2 : 1; }
  __aicore__ inline uint32_t WeightBytes() const { return PaddedColumns() * depth * tiling_.elementBytes; }
  __aicore__ inline uint32_t TokenBytes() const { return PaddedRows() * depth * tiling_.elementBytes; }

  // The step's weights, which lie first in its part of L1.
  __aicore__ inline L1Matrix Weights(const LocalTensor<bfloat16_t>& operands) const {
    return tiling_.layout >= WeightLayout::kTransposedNd
               ? L1Matrix::Nz(operands, PaddedColumns(), depth).T()
               : L1Matrix::Nz(operands, depth, PaddedColumns() * tiling_.elementBytes / sizeof(bfloat16_t));
  }
  // The step is multiplied in equal pieces that fit L0.
  __aicore__ inline uint32_t PieceDepth() const {
    const uint32_t unit = kBlockBytes / tiling_.elementBytes, units = depth / unit;
    const uint32_t most = MatmulTiling::kOperandBytes / kBlockBytes / Greater(PaddedRows(), PaddedColumns());
    return DivideUp(units, DivideUp(units, most)) * unit;
  }

  MatmulTile tile;
  uint32_t k = 0, depth = 0;  // within the part

 private:
  // Cubes that share tokens start at different depths, so that they do not queue at one address. A short
  // step stays last: little work then follows the last byte.
  __aicore__ inline void Place() {
    const uint32_t partDepth =
        Lesser<uint32_t>(tiling_.partDepth, tiling_.depth - tile.part * tiling_.partDepth);
    last_ = (partDepth - 1) / tiling_.stepDepth;
    const uint32_t whole = partDepth / tiling_.stepDepth, start = tile.column / tiling_.tileColumns;
    k = (index_ < whole ? (start + index_) % whole : whole) * tiling_.stepDepth;
    depth = Lesser<uint32_t>(tiling_.stepDepth, partDepth - k);
  }

  const MatmulTiling& tiling_;
  uint32_t index_ = 0, last_ = 0;
};

// One matrix, or two side by side. The left one's columns are then whole fractals.
struct MatmulWeight {
  GM_ADDR left;
  GM_ADDR right = nullptr;
  uint32_t leftColumns = 0;
  uint32_t rowColumns = 0;  // in kNd, if the product takes only some of the matrix's columns
};

// One product. It runs once.
struct Matmul {
  // The sums are [token, part, width]: int32 for int8, and else float32 or bfloat16, as their bytes say.
  __aicore__ inline Matmul(const MatmulTiling& tiling, const GmRows& tokens, const MatmulWeight& weight,
                           const GmRows& sums)
      : tiling(tiling),
        tokens(tokens),
        weight(weight),
        sums(sums),
        partStride(tiling.partDepth),
        sumStride(tiling.width),
        unrequested(tiling, tokens.count),
        incomplete(unrequested) {}

  const MatmulTiling& tiling;
  const GmRows tokens;
  const MatmulWeight weight;
  const GmRows sums;
  uint32_t partStride;  // in a token's row, from one part's first element to the next one's
  uint32_t sumStride;   // and the same in a row of the sums
  // Whether a prefetch may load the tokens too. Without them, the product starts only after all that waits in
  // L1.
  bool tokensReady = false;
  // How many steps a prefetch may load without them. After a full ring, the memory rests until they are in.
  uint32_t mostWaiting = MatmulTiling::kMaxSteps;

  // The first step whose weights are not on their way, and the first whose tokens are not.
  MatmulStep unrequested, incomplete;
  // How many steps lie between those two, and the ring's number for the first of them.
  uint32_t waiting = 0, awaited = 0;
};

// The ring in L1. A step is allocated, published, received and released, each in the order of the steps.
class StepRing {
 public:
  __aicore__ inline ~StepRing() {
    for (; freed_ != released_; ++freed_) WaitFlag<HardEvent::MTE1_MTE2>(freed_ % kSteps);
  }

  __aicore__ inline bool HasRoom(uint32_t bytes) const {
    return released_ == allocated_ || !Displaces(bytes, released_);
  }
  __aicore__ inline LocalTensor<bfloat16_t> Allocate(uint32_t bytes) {
    for (; freed_ != released_ && Displaces(bytes, freed_); ++freed_)
      WaitFlag<HardEvent::MTE1_MTE2>(freed_ % kSteps);
    starts_[allocated_ % kSteps] = NextStart(bytes);
    end_ = NextStart(bytes) + bytes;
    return At(allocated_++);
  }

  __aicore__ inline uint32_t Allocated() const { return allocated_; }
  __aicore__ inline uint32_t Published() const { return published_; }
  __aicore__ inline LocalTensor<bfloat16_t> Unpublished() const { return At(published_); }
  __aicore__ inline void Publish() { SetFlag<HardEvent::MTE2_MTE1>(published_++ % kSteps); }

  __aicore__ inline LocalTensor<bfloat16_t> Receive() {
    WaitFlag<HardEvent::MTE2_MTE1>(released_ % kSteps);
    return At(released_);
  }
  __aicore__ inline void Release() { SetFlag<HardEvent::MTE1_MTE2>(released_++ % kSteps); }

 private:
  static constexpr uint32_t kSteps = MatmulTiling::kMaxSteps, kBytes = MatmulTiling::kStepsBytes;
  static_assert(kSteps <= kEvents && kBytes <= kL1Bytes);

  // Positions only grow, and count modulo the ring. A step does not wrap around.
  __aicore__ inline uint32_t NextStart(uint32_t bytes) const {
    return end_ % kBytes + bytes > kBytes ? end_ - end_ % kBytes + kBytes : end_;
  }
  __aicore__ inline bool Displaces(uint32_t bytes, uint32_t step) const {
    return allocated_ - step == kSteps || NextStart(bytes) + bytes - starts_[step % kSteps] > kBytes;
  }
  __aicore__ inline LocalTensor<bfloat16_t> At(uint32_t step) const {
    return InL1<0, kBytes>::Get<bfloat16_t>()[starts_[step % kSteps] % kBytes / sizeof(bfloat16_t)];
  }

  uint32_t starts_[kSteps] = {};
  uint32_t end_ = 0;
  uint32_t allocated_ = 0, published_ = 0, released_ = 0, freed_ = 0;
};

// Int8 matrices are moved and viewed as bfloat16, two columns as one.
class MatmulCube {
 public:
  // Requests the operands of the products that run next, as far as L1 has room and their tokens are ready.
  template <typename... Products>
  __aicore__ inline void Prefetch(Matmul& product, Products&... later) {
    do {
      while (product.tokensReady && product.awaited == ring_.Published() && product.waiting > 0)
        RequestTokens(product);
    } while (RequestWeights(product));
    if (product.unrequested.Done()) Prefetch(later...);
  }
  __aicore__ inline void Prefetch() {}

  // Takes the first weights of the next product on to L0B, before its tokens are ready.
  __aicore__ inline void Preload(const Matmul& product) {
    if (product.waiting == 0) return;
    const MatmulStep& step = product.incomplete;
    const L1Matrix weights = step.Weights(ring_.Unpublished());
    const uint32_t piece = step.PieceDepth();
    CubeOperands& operands = cube_.operands;
    Order<HardEvent::MTE2_MTE1>(0);
    Order<HardEvent::M_MTE1>(CubeOperands::kNextEvent);
    for (uint32_t k = 0; k < step.depth && operands.CanPreload(); k += piece) {
      const L1Matrix right = weights.Rows(k, Lesser(piece, step.depth - k));
      IsInt8(product.tiling) ? operands.Preload<int8_t>(right) : operands.Preload(right);
    }
  }

  // A step's products fill the pipes' queues and hold up the scalar unit, so later loads go out before them.
  template <typename... Products>
  __aicore__ inline void Run(Matmul& product, Products&... later) {
    product.tokensReady = true;
    for (MatmulStep step(product.tiling, product.tokens.count); !step.Done(); step.Next()) {
      Prefetch(product, later...);
      if (IsInt8(product.tiling)) {
        Accumulate<int8_t>(step);
      } else {
        Accumulate<bfloat16_t>(step);
      }
      if (step.EndsTile()) Store(product, step.tile);
    }
    Prefetch(later...);
  }

 private:
  static constexpr uint32_t kPair = sizeof(bfloat16_t);

  __aicore__ inline bool RequestWeights(Matmul& product) {
    MatmulStep& step = product.unrequested;
    const uint32_t bytes = step.WeightBytes() + step.TokenBytes();
    if (step.Done() || !ring_.HasRoom(bytes)) return false;
    if (!product.tokensReady && product.waiting == product.mostWaiting) return false;
    if (product.waiting++ == 0) product.awaited = ring_.Allocated();
    const LocalTensor<bfloat16_t> target = ring_.Allocate(bytes);
    const MatmulWeight& weight = product.weight;
    const uint32_t width = product.tiling.width, left = weight.right == nullptr ? width : weight.leftColumns;
    LoadWeights(target, product.tiling, step, weight.left, 0, left, weight.rowColumns);
    LoadWeights(target, product.tiling, step, weight.right, left, width, weight.rowColumns);
    step.Next();
    return true;
  }

  // What the step needs of a matrix that holds the product's columns from `begin` to `end`.
  __aicore__ static inline void LoadWeights(const LocalTensor<bfloat16_t>& target, const MatmulTiling& tiling,
                                            const MatmulStep& step, GM_ADDR matrix, uint32_t begin,
                                            uint32_t end, uint32_t rowColumns) {
    const MatmulTile& tile = step.tile;
    const uint32_t first = Greater(tile.column, begin), last = Lesser(tile.column + tile.columns, end);
    if (first >= last) return;
    const GlobalTensor<bfloat16_t> source = Global<bfloat16_t>(matrix);
    const uint32_t perPair = kPair / tiling.elementBytes, padded = step.PaddedColumns();
    const uint32_t width = Greater(end - begin, rowColumns) / perPair, columns = (last - first) / perPair;
    const uint32_t inTile = (first - tile.column) / perPair;
    const uint64_t n = (first - begin) / perPair, k = tile.part * tiling.partDepth + step.k;
    if (tiling.layout == WeightLayout::kNz) {
      DataCopy(target[inTile * step.depth], source[n * tiling.depth + k * kFractalSide],
               DataCopyParams(columns / kFractalSide, step.depth, tiling.depth - step.depth, 0));
    } else if (tiling.layout == WeightLayout::kNd) {
      DataCopy(target[inTile * step.depth], source[k * width + n],
               Nd2NzParams(1, step.depth, columns, 0, width, step.depth, 1, 0));
    } else if (tiling.layout == WeightLayout::kTransposedNd) {
      DataCopy(target[inTile * kFractalSide], source[n * tiling.depth + k],
               Nd2NzParams(1, columns, step.depth, 0, tiling.depth, padded, 1, 0));
    } else {
      const uint32_t paddedWidth = DivideUp(width, kFractalSide) * kFractalSide;
      DataCopy(target[inTile * kFractalSide], source[k * paddedWidth + n * kFractalSide],
               DataCopyParams(step.depth / kFractalSide, columns, paddedWidth - columns, padded - columns));
    }
  }

  __aicore__ inline void RequestTokens(Matmul& product) {
    MatmulStep& step = product.incomplete;
    const GmRows& source = product.tokens;
    const uint32_t elementBytes = product.tiling.elementBytes;
    const uint32_t k = step.tile.part * product.partStride + step.k;
    DataCopy(ring_.Unpublished()[step.WeightBytes() / kPair],
             As<bfloat16_t>(source.data[step.tile.row * source.stride + k * elementBytes]),
             Nd2NzParams(step.Copies(), step.tile.rows, step.depth * elementBytes / kPair, 0,
                         source.stride / kPair, step.PaddedRows(), 1, kFractalSide));
    ring_.Publish();
    step.Next();
    ++product.awaited;
    --product.waiting;
  }

  template <typename T>
  __aicore__ inline void Accumulate(const MatmulStep& step) {
    constexpr uint32_t kPerPair = kPair / sizeof(T);
    const uint32_t rows = step.PaddedRows(), columns = step.PaddedColumns(), piece = step.PieceDepth();
    const LocalTensor<bfloat16_t> operands = ring_.Receive();
    const L1Matrix tokens = L1Matrix::Nz(operands[step.WeightBytes() / kPair], rows, step.depth / kPerPair);
    const L1Matrix weights = step.Weights(operands);
    for (uint32_t k = 0; k < step.depth; k += piece) {
      const uint32_t depth = Lesser(piece, step.depth - k);
      const L1Matrix left = tokens.Columns(k / kPerPair, depth / kPerPair);
      if (step.StartsTile() && k == 0) {
        cube_.Multiply<T>(left, weights.Rows(k, depth), rows - step.Copies() * step.tile.rows,
                          columns - step.tile.columns);
      } else {
        cube_.MultiplyAdd<T>(left, weights.Rows(k, depth));
      }
    }
    ring_.Release();
  }

  __aicore__ inline void Store(const Matmul& product, const MatmulTile& tile) {
    const MatmulTiling& tiling = product.tiling;
    const uint32_t sumBytes = product.sums.bytes / (tiling.parts * product.sumStride);
    const int64_t corner =
        tile.row * product.sums.stride + (tile.part * product.sumStride + tile.column) * sumBytes;
    const GmRows target{product.sums.data[corner], tile.rows, tile.columns * sumBytes, product.sums.stride};
    if (IsInt8(tiling)) {
      cube_.Store<int32_t, int32_t>(target);
    } else if (sumBytes == sizeof(float)) {
      cube_.Store<float>(target);
    } else {
      cube_.Store<bfloat16_t>(target);
    }
  }

  using WideCube = BasicCube<kL0CBytes / MatmulTiling::kSumBytes>;
  static_assert(MatmulTiling::kOperandBytes <= CubeOperands::kMaxBytes);

  WideCube cube_;
  StepRing ring_;
};

}  // namespace k3
