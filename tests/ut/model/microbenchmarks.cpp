// Small kernels, each of which shows the cost model one thing. Their parameters come as the tiling.
#include "kernel_operator.h"
#include "lib/matmul_intf.h"

using namespace AscendC;

template <size_t N>
struct Words {
  uint32_t at[N];
};

// Through a raw pointer, which the model does not see. GET_TILING_DATA would add its time to every kernel.
template <size_t N>
__aicore__ inline Words<N> Parameters(GM_ADDR tiling) {
  Words<N> words;
  for (size_t i = 0; i < N; ++i) words.at[i] = reinterpret_cast<__gm__ uint32_t*>(tiling)[i];
  return words;
}

template <typename T = half>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <typename T = half>
__aicore__ inline LocalTensor<T> Ub(uint32_t address, uint32_t bytes) {
  return LocalTensor<T>(TPosition::VECCALC, address, bytes / sizeof(T));
}

template <HardEvent event>
__aicore__ inline void Order() {
  SetFlag<event>(0);
  WaitFlag<event>(0);
}

// 1,000 Adds of 64 repeats.
extern "C" __global__ __aicore__ void adds(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  const auto [a, b, sum, blockStride, repeatStride, barrier] = Parameters<6>(tiling).at;
  const BinaryRepeatParams strides(1, blockStride, 1, 8, repeatStride, 8);
  for (int i = 0; i < 1000; ++i) {
    Add(Ub<float>(sum, 16384), Ub<float>(a, 32768), Ub<float>(b, 16384), uint64_t{64}, 64, strides);
    if (barrier) PipeBarrier<PIPE_V>();
  }
}

// Some Exps and a load that have nothing in common, issued in that order.
extern "C" __global__ __aicore__ void exps_then_load(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                     GM_ADDR tiling) {
  const auto [exps, repeats, bytes, ordered] = Parameters<4>(tiling).at;
  for (uint32_t i = 0; i < exps; ++i) Exp(Ub<float>(0, 65536), Ub<float>(0, 65536), 64 * repeats);
  if (ordered) Order<HardEvent::V_MTE2>();
  DataCopy(Ub(65536, bytes), Global(x), bytes / 2);
}

// Each core reads its rows of a matrix of halves, tile by tile, `passes` times.
extern "C" __global__ __aicore__ void read_to_ub(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  const auto [rows, width, tileRows, tileWidth, passes] = Parameters<5>(tiling).at;
  const DataCopyExtParams tile(tileRows, 2 * tileWidth, 2 * (width - tileWidth), 0, 0);
  for (uint32_t pass = 0; pass < passes; ++pass) {
    for (uint64_t row = GetBlockIdx() * rows; row < (GetBlockIdx() + 1ul) * rows; row += tileRows) {
      for (uint32_t column = 0; column < width; column += tileWidth) {
        DataCopyPad(Ub(0, 131072), Global(x)[row * width + column], tile, DataCopyPadExtParams<half>());
      }
    }
  }
}

extern "C" __global__ __aicore__ void read_to_l1(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  const auto [rows, width, tileRows, tileWidth, passes] = Parameters<5>(tiling).at;
  const Nd2NzParams tile(1, tileRows, tileWidth, 0, width, tileRows, 1, 0);
  for (uint32_t pass = 0; pass < passes; ++pass) {
    for (uint64_t row = GetBlockIdx() * rows; row < (GetBlockIdx() + 1ul) * rows; row += tileRows) {
      for (uint32_t column = 0; column < width; column += tileWidth) {
        DataCopy(LocalTensor<half>(TPosition::A1, 0, 65536), Global(x)[row * width + column], tile);
      }
    }
  }
}

// Each core reads 256 bytes, at its index times a stride.
extern "C" __global__ __aicore__ void read_one_piece(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                     GM_ADDR tiling) {
  const auto [stride, times] = Parameters<2>(tiling).at;
  for (uint32_t i = 0; i < times; ++i) DataCopy(Ub(0, 256), Global(x)[GetBlockIdx() * stride / 2], 128);
}

// Transposes 16 fractals into L0B, by A3's parameters or by A5's own.
extern "C" __global__ __aicore__ void transposed_load(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                      GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  const LocalTensor<half> to(TPosition::B2, 0, 4096), from(TPosition::A1, 0, 4096);
#if __NPU_ARCH__ == 3510
  if (Parameters<1>(tiling).at[0]) return LoadData(to, from, LoadData2DParamsV2(0, 0, 1, 16, 1, 16, true, 0));
#endif
  LoadData(to, from, LoadData2DParams(0, 16, 1, 0, 0, true, 0));
}

// Writes pieces of 128 KiB to y or to the workspace, then reads them back.
extern "C" __global__ __aicore__ void write_then_read(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                      GM_ADDR tiling) {
  const auto [pieces, toWorkspace] = Parameters<2>(tiling).at;
  const GlobalTensor<half> target = Global(toWorkspace ? GetUserWorkspace(workspace) : y);
  for (uint32_t i = 0; i < pieces; ++i) DataCopy(target[i * 65536], Ub(0, 131072), 65536);
  Order<HardEvent::MTE3_MTE2>();
  for (uint32_t i = 0; i < pieces; ++i) DataCopy(Ub(0, 131072), target[i * 65536], 65536);
}

extern "C" __global__ __aicore__ void scalar_loads(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  const auto [count, stride] = Parameters<2>(tiling).at;
  for (uint32_t i = 0; i < count; ++i) Global(x).GetValue(i * stride);
}

// The cube multiplies 64 x 64 x 64, then the vector cores take an Exp: each on its own, or in turns.
extern "C" __global__ __aicore__ void cube_and_vectors(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                       GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const auto [rounds, inTurns, inFloat] = Parameters<3>(tiling).at;
  const auto multiply = [](auto element) {
    using T = decltype(element);
    Mmad(LocalTensor<float>(TPosition::CO1, 0, 4096), LocalTensor<T>(TPosition::A2, 0, 4096),
         LocalTensor<T>(TPosition::B2, 0, 4096), MmadParams(64, 64, 64, 0, false, true));
  };
  for (uint32_t i = 0; i < rounds; ++i) {
    if ASCEND_IS_AIC {
      inFloat ? multiply(float()) : multiply(half());
      if (inTurns) CrossCoreSetFlag<2, PIPE_M>(0);
      if (inTurns) CrossCoreWaitFlag(1);
    } else {
      if (inTurns) CrossCoreWaitFlag(0);
      Exp(Ub<float>(0, 4096), Ub<float>(0, 4096), 1024);
      if (inTurns) CrossCoreSetFlag<2, PIPE_V>(1);
    }
  }
}

// A loop over `count` registers: each is loaded, goes through `body`, and is stored.
template <typename Body>
__simd_callee__ inline void Map(__ubuf__ float* to, __ubuf__ float* from, uint16_t count, Body body) {
  Reg::MaskReg all = Reg::CreateMask<float>();
  Reg::RegTensor<float> x, y;
  for (uint16_t i = 0; i < count; ++i) {
    Reg::LoadAlign(x, from + 64 * i);
    body(y, x, all);
    Reg::StoreAlign(to + 64 * i, y, all);
  }
}

// The arithmetic of asc-devkit's examples: x / (1 + exp(b (x + a x^3))), and then exp(2 - (y + 1)^2 / 2).
// That comes not at all, in the same loop, or in a second one.
__simd_vf__ inline void Gelu(__ubuf__ float* to, __ubuf__ float* from, uint32_t loopOfBell) {
  const auto bell = [](auto& y, auto& x, auto& all) {
    Reg::Adds(y, x, 1.0f, all);
    Reg::Mul(y, y, y, all);
    Reg::Muls(y, y, -0.5f, all);
    Reg::Adds(y, y, 2.0f, all);
    Reg::Exp(y, y, all);
  };
  Map(to, from, 128, [&](auto& y, auto& x, auto& all) {
    Reg::Mul(y, x, x, all);
    Reg::Mul(y, y, x, all);
    Reg::Muls(y, y, 0.045f, all);
    Reg::Add(y, y, x, all);
    Reg::Muls(y, y, -1.6f, all);
    Reg::Exp(y, y, all);
    Reg::Adds(y, y, 1.0f, all);
    Reg::Div(y, x, y, all);
    if (loopOfBell == 1) bell(y, y, all);
  });
  if (loopOfBell == 2) Map(to, to, 128, bell);
}

// Instructions that depend on nothing but the load: `exps`, `casts` from int32, and `maxima` of blocks.
__simd_vf__ inline void Independent(__ubuf__ float* to, __ubuf__ float* from, uint32_t exps, uint32_t casts,
                                    uint32_t maxima) {
  static constexpr Reg::CastTrait kRound{.mrgMode = Reg::MaskMergeMode::ZEROING,
                                         .roundMode = RoundMode::CAST_RINT};
  Map(to, from, 256, [&](auto& y, auto& x, auto& all) {
    y = x;
    for (uint32_t i = 0; i < exps; ++i) Reg::Exp(y, x, all);
    for (uint32_t i = 0; i < casts; ++i)
      Reg::Cast<float, int32_t, kRound>(y, (Reg::RegTensor<int32_t>&)x, all);
    for (uint32_t i = 0; i < maxima; ++i) Reg::ReduceDataBlock<Reg::ReduceType::MAX>(y, x, all);
  });
}

__aicore__ inline __ubuf__ float* At(uint32_t address) {
  return (__ubuf__ float*)Ub<float>(address, 65536).GetPhyAddr();
}

extern "C" __global__ __aicore__ void gelu(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  for (int i = 0; i < 128; ++i) asc_vf_call<Gelu>(At(65536), At(0), Parameters<1>(tiling).at[0]);
}

extern "C" __global__ __aicore__ void independent(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  const auto [exps, casts, maxima] = Parameters<3>(tiling).at;
  asc_vf_call<Independent>(At(65536), At(0), exps, casts, maxima);
}

__simd_vf__ inline void LoadStrided(__ubuf__ float* from, uint32_t stride) {
  Reg::MaskReg all = Reg::CreateMask<float>();
  Reg::RegTensor<float> x;
  for (int i = 0; i < 1024; ++i)
    Reg::LoadAlign<float, Reg::DataCopyMode::DATA_BLOCK_COPY>(x, from, stride, all);
}

__simd_vf__ inline void StoreStrided(__ubuf__ float* to, uint32_t stride) {
  Reg::MaskReg all = Reg::CreateMask<float>();
  Reg::RegTensor<float> x;
  Reg::Duplicate(x, 0.0f);
  for (int i = 0; i < 1024; ++i)
    Reg::StoreAlign<float, Reg::DataCopyMode::DATA_BLOCK_COPY>(to, x, stride, all);
}

extern "C" __global__ __aicore__ void strided_blocks(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                     GM_ADDR tiling) {
  const auto [stride, stores] = Parameters<2>(tiling).at;
  stores ? asc_vf_call<StoreStrided>(At(0), stride) : asc_vf_call<LoadStrided>(At(0), stride);
}

// Twenty sums of 128 x 128 in one buffer. Mode 0 hands it over by events, and 1 and 2 by unit flags, with the
// same order on both sides or with different orders.
extern "C" __global__ __aicore__ void sums_through_one_buffer(GM_ADDR x, GM_ADDR y, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  const auto [mode, hf32] = Parameters<2>(tiling).at;
  const LocalTensor<float> a(TPosition::A2, 0, 16384), b(TPosition::B2, 0, 16384),
      sum(TPosition::CO1, 0, 16384);
  FixpipeParamsV220 drain(128, 128, 128, 128, false);
  drain.unitFlag = mode ? 3 : 0;
  SetMMLayoutTransform(mode == 1);
  SetHF32Mode(hf32 != 0);
  for (int i = 0; i < 20; ++i) {
    Mmad(sum, a, b, MmadParams(128, 128, 64, drain.unitFlag, false, true));
    if (!mode) Order<HardEvent::M_FIX>();
    Fixpipe(Global<float>(y), sum, drain);
    if (!mode) Order<HardEvent::FIX_M>();
  }
  SetHF32Mode(false);
}
