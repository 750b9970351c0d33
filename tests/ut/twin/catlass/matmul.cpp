// C = A B by CATLASS's ping-pong block, which does every copy, load, product and flag. Only the loop over the
// blocks of C is ours, since CATLASS writes its own in a form that g++ does not take.
#include "catlass/gemm/block/block_mmad.hpp"

using namespace Catlass;

template <typename T, typename LayoutA, typename LayoutB, bool kUnitFlag>
__aicore__ inline void Multiply(GM_ADDR a, GM_ADDR b, GM_ADDR c, GM_ADDR tiling) {
  constexpr uint32_t kM = 64, kN = 96;
  using Block = Gemm::Block::BlockMmad<Gemm::MmadAtlasA2Pingpong<kUnitFlag>, GemmShape<kM, kN, 128>,
                                       GemmShape<kM, kN, 64>, Gemm::GemmType<T, LayoutA>,
                                       Gemm::GemmType<T, LayoutB>, Gemm::GemmType<T, layout::RowMajor>>;
  struct Sizes {
    uint32_t m, n, k;
  };
  GET_TILING_DATA_WITH_STRUCT(Sizes, sizes, tiling);
  const auto [m, n, k] = sizes;
  const LayoutA inA(m, k);
  const LayoutB inB(k, n);
  const layout::RowMajor inC(m, n);
  AscendC::GlobalTensor<T> left, right, out;
  left.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(a));
  right.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(b));
  out.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(c));

  Arch::Resource<Arch::AtlasA2> resource;
  Block block(resource);
  for (uint32_t row = kM * AscendC::GetBlockIdx(); row < m; row += kM * AscendC::GetBlockNum()) {
    for (uint32_t column = 0; column < n; column += kN) {
      block(left[inA.GetOffset({row, 0u})], inA, right[inB.GetOffset({0u, column})], inB,
            out[inC.GetOffset({row, column})], inC, {min(kM, m - row), min(kN, n - column), k});
    }
  }
  AscendC::PipeBarrier<PIPE_ALL>();
}

__global__ __aicore__ void by_rows(GM_ADDR a, GM_ADDR b, GM_ADDR c, GM_ADDR, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  Multiply<half, layout::RowMajor, layout::RowMajor, false>(a, b, c, tiling);
}

__global__ __aicore__ void by_columns(GM_ADDR a, GM_ADDR b, GM_ADDR c, GM_ADDR, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  Multiply<bfloat16_t, layout::ColumnMajor, layout::ColumnMajor, true>(a, b, c, tiling);
}
