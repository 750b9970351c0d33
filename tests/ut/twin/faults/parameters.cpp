// Each kernel is a table, and a launch runs one row of it. A row gives a good value, a bad one, the twin's
// answer to the bad one (* and ? are wildcards), and the call, in which the value is `v` or the type is `T`.
//
// The limits are those of the vendor's API pages (asc-devkit, docs/zh/api), or else the widths of its fields.
// Where no memory is large enough for the last good value, another count is 0, which moves nothing.
#include "rig.h"

using enum TPosition;

struct Choice {
  bool mended;
  uint8_t row;
};

// Adds large tensors to the rig's, so that most limits are met before a buffer's end.
#define TABLE(type)                                                                            \
  RIG(type);                                                                                   \
  GET_TILING_DATA_WITH_STRUCT(Choice, choice, tiling);                                         \
  const LocalTensor<float> ub(VECCALC, 0, 47 * 1024), l0c(CO1, 0, 32 * 1024);                  \
  const LocalTensor<half> l1(A1, 0, 256 * 1024), l0a(A2, 0, 32 * 1024), l0b(B2, 0, 32 * 1024); \
  int row = 0
#define EITHER(good, bad, ...) \
  if (row++ == choice.row) {   \
    if (mended) {              \
      good;                    \
      __VA_ARGS__;             \
    } else {                   \
      bad;                     \
      __VA_ARGS__;             \
    }                          \
  }
#define VALUE(good, bad, answer, ...) EITHER(const auto v = good, const auto v = bad, __VA_ARGS__)
#define DTYPE(good, bad, answer, ...) EITHER(using T = good, using T = bad, __VA_ARGS__)

template <typename T, typename U>
__aicore__ inline LocalTensor<T> As(const LocalTensor<U>& tensor) {
  return tensor.template ReinterpretCast<T>();
}

__global__ __aicore__ void tensors(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(VECIN, GM, "the twin has no on-chip memory at this position", LocalTensor<float>(v, 0, 8));
  VALUE(VECIN, C2, "the twin has no on-chip memory at this position", LocalTensor<float>(v, 0, 8));
  VALUE(32, 16, "the buffer at UB+16 is not aligned to 32 bytes", LocalTensor<float>(VECIN, v, 8));
  VALUE(a, l1, "the tensor lies in L1, not in UB", v.GetPhyAddr());
  VALUE(a, l1, "the element lies in L1, not in UB", v.GetValue(0));
  VALUE(4, 2, "the element at y+2 is not aligned to 4 bytes", Global(output + v).SetValue(0, 1));
  DTYPE(uint16_t, uint32_t, "the host wrote a smaller tiling", GET_TILING_DATA_WITH_STRUCT(T, t, tiling));
}

__global__ __aicore__ void copies(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(8, 4, "dst at UB+16 is not aligned to 32 bytes", DataCopy(a[v], x, 8));
  VALUE(8, 4, "src at UB+16 is not aligned to 32 bytes", DataCopy(y, a[v], 8));
  VALUE(65535, 65536, "blockLen is 65536, outside 0 to 65535", DataCopy(a, x, {0, v, 0, 0}));
  VALUE(65535, 65536, "dstStride is 65536, outside 0 to 65535", DataCopy(a, x, {1, 1, 0, v}));
  VALUE(a, As<float>(l1), "dst lies in L1, not in UB", DataCopyPad(v, x, {1, 4, 0, 0, 0}, {}));
  VALUE(4, 6, "blockLen is 6, not a whole number of elements", DataCopyPad(y, a, {1, v, 0, 0, 0}));
  VALUE(2097151, 2097152, "blockLen in bytes is 2097152, outside 0 to 2097151",
        DataCopyPad(Global<int8_t>(output), As<int8_t>(a), {0, v, 0, 0, 0}));
  const DataCopyExtParams one(1, 4, 0, 0, 0);
  VALUE(8, 9, "the padding in bytes is 36, outside 0 to 32", DataCopyPad(a, x, one, {true, v, 0, 0}));
  VALUE(8, 9, "the padding in bytes is 36, outside 0 to 32", DataCopyPad(a, x, one, {true, 0, v, 0}));
  VALUE(0, 1 << 30, "the padding in bytes is 4294967296, outside 0 to 32",
        DataCopyPad(a, x, one, {true, v, 0, 0}));
  VALUE(0, 5, "paddingValue is not 0, and the type has 64 bits",
        DataCopyPad(As<int64_t>(a), Global<int64_t>(input), {1, 8, 0, 0, 0}, {true, 0, 1, v}));
}

__global__ __aicore__ void copies_a3(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(4294967295, 4294967296, "dstStride is 4294967296, outside 0 to 4294967295",
        DataCopyPad(a, x, {1, 4, 0, v, 0}, {}));
}

__global__ __aicore__ void copies_a5(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(65535, 65536, "the gap on the chip, in blocks, is 65536, outside 0 to 65535",
        DataCopyPad(a, x, {1, 4, 0, v, 0}, {}));
  VALUE(65535, 65536, "the gap on the chip, in blocks, is 65536, outside 0 to 65535",
        DataCopyPad(y, a, {1, 4, v, 0, 0}));
}

__global__ __aicore__ void elementwise(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(8, 4, "a source at UB+16 is not aligned to 32 bytes", Abs(b, a[v], 8));
  VALUE(a, As<float>(l1), "a source lies in L1, not in UB", Abs(b, v, 8));
  VALUE(255, 256, "a block stride is 256, outside 0 to 255", Add(b, a, a, 8, 1, {1, 1, v, 8, 8, 8}));
  VALUE(65535, 65536, "a block stride is 65536, outside 0 to 65535", Abs(b, a, 8, 1, {1, v, 8, 8}));
  VALUE(255, 256, "a repeat stride is 256, outside 0 to 255", Abs(b, a, 8, 1, {1, 1, v, 8}));
  const auto widen = [&](UnaryRepeatParams p) { Cast(b, As<half>(a), RoundMode::CAST_NONE, 8, 1, p); };
  VALUE(65535, 65536, "a block stride is 65536, outside 0 to 65535", widen({v, 1, 8, 4}));
  VALUE(255, 256, "a repeat stride is 256, outside 0 to 255", widen({1, 1, 8, v}));
  DTYPE(int32_t, float, "dtype float: on A? this takes int16_t, uint16_t, int32_t, uint32_t",
        ShiftRight(As<T>(b), As<T>(a), T(1), 8));
  DTYPE(half, int16_t, "overlap: repeat 1 reads what an earlier repeat wrote",
        Add(As<T>(b), As<T>(a), As<T>(b), 128, 2, {1, 1, 1, 0, 8, 0}));
}

// Only A3 is tried, since the vendor allows these on A5.
__global__ __aicore__ void vectors_a3(ARGUMENTS) {
  TABLE(AIV_ONLY);
  const auto shift = [&]<typename T>(T bits) { ShiftRight(As<T>(b), As<T>(a), bits, 8); };
  VALUE(16, 17, "scalarValue is 17, outside 0 to 16", shift(int16_t{v}));
  VALUE(32, 33, "scalarValue is 33, outside 0 to 32", shift(uint32_t{v}));
  uint64_t kept;
  DTYPE(int16_t, int8_t, "dtype int8_t: on A3 this takes half, bfloat16_t, float, int16_t, uint16_t, *",
        Duplicate(As<T>(a), T(1), 8));
  DTYPE(int16_t, int8_t, "dtype int8_t: on A3 this takes *", Brcb(As<T>(b), As<T>(a), 1, {}));
  DTYPE(int16_t, int8_t, "dtype int8_t: on A3 this takes *",
        GatherMask(As<T>(b), As<T>(a), 1, true, 8, {1, 1, 8, 0}, kept));
}

__global__ __aicore__ void gather_mask(ARGUMENTS) {
  TABLE(AIV_ONLY);
  const GatherMaskParams once(1, 1, 8, 0);
  uint64_t kept;
  VALUE(1, 0, "src1Pattern is 0, outside 1 to 7", GatherMask(b, a, v, true, 8, once, kept));
  VALUE(7, 8, "src1Pattern is 8, outside 1 to 7", GatherMask(b, a, v, true, 8, once, kept));
  VALUE(1, 0, "mask is 0, outside 1 to *", GatherMask(b, a, 1, true, v, once, kept));
  VALUE(0, 8, "overlap: the target covers a part of the source",
        GatherMask(a[v], a, 1, true, 64, once, kept));
  VALUE(64, 56, "overlap: the target covers a part of the source",
        GatherMask(a[v], a, 1, true, 64, once, kept));
  const auto gather = [&](GatherMaskParams p) { GatherMask(b, a, 1, true, 8, p, kept); };
  VALUE(255, 256, "a block stride is 256, outside 0 to 255", gather({v, 1, 8, 0}));
  VALUE(2, 65536, "repeatTimes is 65536, outside ? to 65535", gather({1, v, 8, 0}));
  DTYPE(uint32_t, uint16_t, "dtype uint16_t: on A? this takes uint32_t",
        GatherMask(b, a, As<T>(a), true, 8, once, kept));
  VALUE(255, 256, "src1RepeatStride is 256, outside 0 to 255",
        GatherMask(b, a, As<uint32_t>(a), true, 8, {1, 1, 8, v}, kept));
  VALUE(65535, 65536, "a repeat stride is 65536, outside 0 to 65535", gather({1, 1, v, 0}));
  VALUE(8, 4, "src1Pattern at UB+16 is not aligned to 32 bytes",
        GatherMask(b, a, As<uint32_t>(a[v]), true, 8, once, kept));
}

__global__ __aicore__ void brcb(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", Brcb(b[v], a, 1, {}));
  VALUE(8, 4, "src at UB+16 is not aligned to 32 bytes", Brcb(b, a[v], 1, {}));
  VALUE(255, 256, "repeatTime is 256, outside ? to 255", Brcb(ub[2048], ub, v, {}));
  VALUE(1, 0, "dstBlkStride is 0, outside 1 to 65535", Brcb(b, a, 1, {v, 8}));
  VALUE(65535, 65536, "dstRepStride is 65536, outside 0 to 65535", Brcb(b, a, 1, {1, v}));
  VALUE(8, 0, "overlap: the source and the target share memory", Brcb(a[v], a, 1, {}));
  VALUE(64, 56, "overlap: the source and the target share memory", Brcb(a, a[v], 1, {}));
}

__global__ __aicore__ void brcb_a5(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(1, 0, "repeatTime is 0, outside 1 to 255", Brcb(b, a, v, {}));
}

__global__ __aicore__ void reductions(ARGUMENTS) {
  TABLE(AIV_ONLY);
  using enum ReduceOrder;
  DTYPE(half, int16_t, "dtype int16_t: on A? this takes half, float",
        BlockReduceSum(As<T>(b), As<T>(a), 1, 8, 1, 1, 8));
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", BlockReduceSum(b[v], a, 1, 8, 1, 1, 8));
  VALUE(8, 4, "dst at UB+4104 is not aligned to 16 bytes",
        BlockReduceMax(As<half>(b)[v], As<half>(a), 1, 8, 1, 1, 8));
  VALUE(2, 1, "dst at UB+4098 is not aligned to 4 bytes",
        WholeReduceSum(As<float>(As<half>(b)[v]), a, 8, 1, 1, 1, 8));
  VALUE(65535, 65536, "dstRepStride is 65536, outside 0 to 65535", WholeReduceSum(b, a, 8, 1, v, 1, 8));
  VALUE(65535, 65536, "a block stride is 65536, outside 0 to 65535", WholeReduceSum(b, a, 8, 1, 1, v, 8));
  VALUE(65535, 65536, "a repeat stride is 65536, outside 0 to 65535", WholeReduceSum(b, a, 8, 1, 1, 1, v));
  VALUE(56, 64, "overlap: repeat 1 reads what an earlier repeat wrote",
        BlockReduceSum(a[v], a, 2, 64, 1, 1, 8));
  VALUE(128, 127, "overlap: repeat 1 reads what an earlier repeat wrote",
        WholeReduceSum(a[v], a, 64, 2, 1, 1, 8));
  VALUE(64, 128, "overlap: repeat 2 reads what an earlier repeat wrote",
        WholeReduceSum(a, a, 64, 3, v, 1, 8));
  VALUE(ORDER_ONLY_VALUE, ORDER_VALUE_INDEX, "dst at UB+4100 is not aligned to 8 bytes",
        WholeReduceMax(b[1], a, 8, 1, 1, 1, 8, v));
  VALUE(2, 1, "dst at UB+4100 is not aligned to 8 bytes", ReduceMax(b[v], a, a, 8));
  VALUE(8, 4, "sharedTmpBuffer at UB+4112 is not aligned to 32 bytes", ReduceSum(b, a, b[v], 8));
  VALUE(8, 9, "out of bounds: it writes bytes 4064 to 4100 of *", ReduceSum(b, a, b[1016], 64, v, 8));
  VALUE(true, false, "uninitialised: no ReduceSum of a count has run", if (v) ReduceSum(b, a, b, 8);
        GetReduceRepeatSumSpr<float>());
  DTYPE(half, bfloat16_t, "dtype bfloat16_t: on A? this takes half, float",
        ReduceMin(As<T>(b), As<T>(a), As<T>(a), 8));
  DTYPE(float, bfloat16_t, "dtype bfloat16_t: on A? this takes half, float", ReduceSum(b, a, b, 8),
        GetReduceRepeatSumSpr<T>());
  VALUE(65535, 65536, "a repeat stride is 65536, outside 0 to 65535", ReduceSum(b, a, b, 64, 1, v));
  VALUE(256, -1, "repeatTime is -1, outside ? to 2147483647", ReduceSum(b, a, b, 64, v, 0));
  const uint32_t shape[] = {1, 8};
  VALUE(false, true, "the twin does not run this high-level call",
        if (v) ReduceSum<float, Pattern::Reduce::AR>(b, a, shape, true));
}

__global__ __aicore__ void selections(ARGUMENTS) {
  TABLE(AIV_ONLY);
  using enum SELMODE;
  const auto bits = As<uint8_t>(b);
  VALUE(64, 72, "288 bytes are not whole repeats of 256, and the device would drop the rest",
        Compare(bits, a, a, CMPMODE::LT, v));
  DTYPE(int8_t, int16_t, "dtype int16_t: on A? this takes int8_t, uint8_t",
        Compares(As<T>(b), a, 0.0f, CMPMODE::LT, 64));
  VALUE(true, false, "uninitialised: no Compare has written the register",
        if (v) Compare(a, a, CMPMODE::LT, 64, {});
        GetCmpMask(b));
  VALUE(VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, "selMode is for a scalar, and src1 is none",
        Select(a, bits, a, a, v, 8));
  VALUE(32, 8, "selMask at UB+4104 is not aligned to 32 bytes",
        Select(a, bits[v], a, a, VSEL_CMPMASK_SPR, 8));
  DTYPE(float, int64_t, "dtype int64_t: on A? this takes half, *",
        Compare(bits, As<T>(a), As<T>(a), CMPMODE::EQ, 64));
  DTYPE(float, int32_t, "dtype int32_t: on A? this takes half, float",
        Compare(As<T>(a), As<T>(a), CMPMODE::EQ, 64, {}));
  VALUE(32, 8, "dst at UB+4104 is not aligned to 32 bytes", Compare(bits[v], a, a, CMPMODE::LT, 64));
  VALUE(255, 256, "a block stride is 256, outside 0 to 255",
        Compare(bits, ub[2048], a, CMPMODE::LT, 64, 1, {1, v, 1, 8, 8, 8}));
  VALUE(64, 65, "the number of repeats is 2, outside 1 to 1", SetMaskCount(),
        SetVectorMask<float, MaskMode::COUNTER>(v), Compare<float, false>(a, a, CMPMODE::LT, 0, {}),
        SetMaskNorm());
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", Compare(a, a, CMPMODE::LT, 64, {}),
        GetCmpMask(b[v]));
  DTYPE(float, int64_t, "dtype int64_t: on A? this takes half, *",
        Select(As<T>(a), bits, As<T>(a), As<T>(a), VSEL_CMPMASK_SPR, 8));
  DTYPE(uint64_t, int8_t, "dtype int8_t: on A? this takes uint8_t, uint16_t, uint32_t, uint64_t",
        Select(a, As<T>(b), a, a, VSEL_CMPMASK_SPR, 8));
  VALUE(255, 256, "a repeat stride is 256, outside 0 to 255",
        Select(a, bits, a, a, VSEL_CMPMASK_SPR, 8, 1, {1, 1, 1, 8, 8, v}));
  VALUE(64, 8, "overlap: *", Select(a[v], bits, a, a, VSEL_CMPMASK_SPR, 64));
}

__global__ __aicore__ void gathers(ARGUMENTS) {
  TABLE(AIV_ONLY);
  const auto offsets = As<uint32_t>(ub[4096]);
  const auto gather = [&](const LocalTensor<float>& dst, uint32_t offset) {
    Duplicate(offsets, offset, 8);
    Gather(dst, a, offsets, 0, 8);
  };
  VALUE(4092, 4096, "out of bounds: it reads bytes 4096 to 4100 of the 4096 at UB+0", gather(b, v));
  VALUE(4, 2, "not aligned: the offset 2 is no multiple of 4", gather(b, v));
  VALUE(b, a, "overlap: the source and the target share memory", gather(v, 0));
  VALUE(32u, 16u, "not aligned: the offset 16 is no multiple of 32", Duplicate(offsets, v, 8),
        Gatherb(As<uint32_t>(b), As<uint32_t>(a), offsets, 1, {}));
  VALUE(64, 60, "overlap: the source and the target share memory", gather(a[8], v));
  VALUE(28, 32, "overlap: the source and the target share memory", gather(a[8], v));
  Duplicate(offsets, 0u, 64);
  DTYPE(int16_t, int64_t, "dtype int64_t: on A? this takes *", Gather(As<T>(b), As<T>(a), offsets, 0, 8));
  VALUE(8, 4, "src at UB+16 is not aligned to 32 bytes", Gather(b, a[v], offsets, 0, 8));
  VALUE(8, 4, "srcOffset at UB+16400 is not aligned to 32 bytes", Gather(b, a, offsets[v], 0, 8));
  VALUE(65535, 65536, "a repeat stride is 65536, outside 0 to 65535", Gather(b, a, offsets, 0, 8, 1, v));
  const auto from = As<uint32_t>(a), to = As<uint32_t>(b);
  VALUE(1, 256, "repeatTime is 256, outside ? to 255", Gatherb(to, from, offsets, v, {}));
  VALUE(255, 256, "a repeat stride is 256, outside 0 to 255", Gatherb(to, from, offsets, 1, {1, v}));
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", Gatherb(to[v], from, offsets, 1, {}));
  VALUE(8, 4, "src at UB+16 is not aligned to 32 bytes", Gatherb(to, from[v], offsets, 1, {}));
  VALUE(8, 4, "offset at UB+16400 is not aligned to 32 bytes", Gatherb(to, from, offsets[v], 1, {}));
}

__global__ __aicore__ void gathers_a5(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(131070u, 131072u, "an offset is 131072, outside 0 to 131071", Duplicate(As<uint32_t>(a), v, 8),
        Gather(As<half>(b), As<half>(ub), As<uint32_t>(a), 0, 8));
}

__global__ __aicore__ void transposes(ARGUMENTS) {
  TABLE(AIV_ONLY);
  DTYPE(half, float, "dtype float: on A? this takes int16_t, uint16_t, half", Transpose(As<T>(b), As<T>(a)));
  VALUE(0, 16, "overlap: the target covers a part of the source", Transpose(As<half>(a)[v], As<half>(a)));
  const auto move = [&](const LocalTensor<float>& dst, uint32_t c, uint32_t w) {
    Transpose(dst, a, As<uint8_t>(b), {1, c, 1, w, TransposeType::TRANSPOSE_NCHW2NHWC});
  };
  VALUE(8, 4, "not aligned: hSize * wSize is 16 bytes, not whole blocks of 32", move(ub[4096], 2, v));
  VALUE(6, 7, "out of bounds: it writes bytes 0 to 4608 of the 4096 at UB+4096", move(ub[4096], v, 8));
  VALUE(16, 8, "overlap: the source and the target share memory", move(a[v], 2, 8));
  uint64_t blocks[16];
  VALUE(0, 4096, "out of bounds: an address lies in no tensor whose GetPhyAddr the kernel has called",
        for (int i = 0; i < 16; ++i) blocks[i] = a.GetPhyAddr(8 * i) + v;
        TransDataTo5HD<half>(blocks, blocks, {}));
  const auto from = As<half>(a), to = As<half>(b);
  VALUE(16, 8, "dst at UB+4112 is not aligned to 32 bytes", Transpose(to[v], from));
  VALUE(16, 8, "src at UB+16 is not aligned to 32 bytes", Transpose(to, from[v]));
  using enum TransposeType;
  const auto room = As<uint8_t>(ub[4096]);
  VALUE(16, 32, "hSize is 32, outside 16 to 16",
        Transpose(to, from, room, {1, 1, v, 16, TRANSPOSE_ND2ND_B16}));
  VALUE(16, 32, "wSize is 32, outside 16 to 16",
        Transpose(to, from, room, {1, 1, 16, v, TRANSPOSE_ND2ND_B16}));
  const TransposeParamsExt one(1, 2, 1, 16, TRANSPOSE_NCHW2NHWC);
  DTYPE(int32_t, int64_t, "dtype int64_t: on A? this takes *", Transpose(As<T>(b), As<T>(a), room, one));
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", Transpose(b[v], a, room, one));
  VALUE(8, 4, "src at UB+16 is not aligned to 32 bytes", Transpose(b, a[v], room, one));
  VALUE(32, 16, "sharedTmpBuffer at UB+16400 is not aligned to 32 bytes", Transpose(b, a, room[v], one));
  VALUE(65535, 65536, "nSize is 65536, outside 0 to 65535",
        Transpose(b, a, room, {v, 0, 1, 8, one.transposeType}));
  VALUE(4095, 4096, "cSize is 4096, outside 0 to 4095",
        Transpose(b, a, room, {0, v, 1, 8, one.transposeType}));
  VALUE(511, 512, "hSize * wSize is 4096, outside 0 to 4095",
        Transpose(b, a, room, {0, 1, v, 8, one.transposeType}));
  const auto turn = [&](uint32_t repeats, uint32_t dstStride, uint32_t srcStride, uint32_t shift) {
    for (int i = 0; i < 16; ++i) blocks[i] = ub.GetPhyAddr(8 * i + shift);
    TransDataTo5HD<half>(blocks, blocks, {false, false, repeats, dstStride, srcStride});
  };
  VALUE(255, 256, "repeatTimes is 256, outside 0 to 255", turn(v, 16, 16, 0));
  VALUE(65535, 65536, "dstRepStride is 65536, outside 0 to 65535", turn(0, v, 0, 0));
  VALUE(65535, 65536, "srcRepStride is 65536, outside 0 to 65535", turn(0, 0, v, 0));
  VALUE(8, 4, "a block at UB+16 is not aligned to 32 bytes", turn(1, 0, 0, v));
}

__global__ __aicore__ void modes(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(64, 65, "the mask's length is 65, outside 0 to 64", SetVectorMask<float>(v));
  VALUE(true, false, "unpaired mode: no SetMaskNorm follows", SetMaskCount(); if (v) SetMaskNorm());
  VALUE(true, false, "unpaired mode: no DisableDmaAtomic follows", SetAtomicAdd<float>();
        if (v) DisableDmaAtomic());
  DTYPE(int32_t, uint32_t, "dtype uint32_t: on A? this takes *", SetAtomicMax<T>(), DisableDmaAtomic());
  DTYPE(float, half, "wrong mode: the atomic mode is for half, and this copies float", SetAtomicAdd<T>(),
        DataCopy(y, a, 8), DisableDmaAtomic());
  VALUE(true, false, "wrong mode: a cast from int32_t to half needs SetDeqScale first",
        if (v) SetDeqScale(half(1));
        Cast(As<half>(b), As<int32_t>(a), RoundMode::CAST_NONE, 8));
  VALUE(4095, 4096, "a repeat stride is 4096, outside 0 to 4095", Copy(b, a, 8, 1, {1, 1, 8, v}));
  VALUE(CacheMode::CACHE_MODE_DISABLE, CacheMode::CACHE_MODE_PERSISTENT,
        "no chip has CACHE_MODE_PERSISTENT yet", Global(input).SetL2CacheHint(v));
  const auto copyRows = [&](int64_t repeats, uint32_t stride) {
    SetMaskCount();
    SetVectorMask<float, MaskMode::COUNTER>(8);
    Copy<float, false>(b, a, MASK_PLACEHOLDER, repeats, {1, 1, 0, stride});
    SetMaskNorm();
  };
  VALUE(255, 256, "repeatTime is 256, outside ? to 255", copyRows(v, 0));
  VALUE(4095, 4096, "a repeat stride is 4096, outside 0 to 4095", copyRows(1, v));
}

__global__ __aicore__ void more_vectors(ARGUMENTS) {
  TABLE(AIV_ONLY);
  DTYPE(int32_t, int16_t, "dtype int16_t: on A? this takes half, float, int32_t",
        Relu(As<T>(b), As<T>(a), 8));
  DTYPE(int16_t, int32_t, "dtype int32_t: on A? this takes half, float, int16_t",
        AddRelu(As<T>(b), As<T>(a), As<T>(a), 8));
  DTYPE(int32_t, float, "dtype float: on A? this takes int16_t, *", ShiftLeft(As<T>(b), As<T>(a), T(1), 8));
  DTYPE(int16_t, float, "dtype float: on A? this takes int16_t, *", Not(As<T>(b), As<T>(a), 8));
  DTYPE(int16_t, int64_t, "dtype int64_t: on A? this takes *", Copy(As<T>(b), As<T>(a), 8, 1, {1, 1, 8, 8}));
  DTYPE(int32_t, uint32_t, "dtype uint32_t: on A? this takes half, float, int16_t, int32_t",
        CreateVecIndex(As<T>(a), T(0), 8));
  VALUE(8, 4, "dst at UB+16 is not aligned to 32 bytes", CreateVecIndex(a[v], 0.0f, 8));
  VALUE(8, 1u << 31, "count is 2147483648, outside ? to 2147483647", CreateVecIndex(a, 0.0f, v));
}

// Runs the call in a vector function. `r` is a register of T, and `m` a mask.
#define IN_FUNCTION(...)                   \
  constexpr auto function = [] {           \
    Reg::MaskReg m = Reg::CreateMask<T>(); \
    Reg::RegTensor<float> ones;            \
    Reg::Duplicate(ones, 1.0f);            \
    auto& r = (Reg::RegTensor<T>&)ones;    \
    __VA_ARGS__;                           \
  };                                       \
  asc_vf_call<function>()

__global__ __aicore__ void registers_a5(ARGUMENTS) {
  TABLE(AIV_ONLY);
  DTYPE(half, uint32_t, "dtype uint32_t: on A5 this takes half, float, int32_t",
        IN_FUNCTION(Reg::Relu(r, r, m)));
  DTYPE(int32_t, uint32_t, "dtype uint32_t: on A5 this takes half, float, int32_t",
        IN_FUNCTION(Reg::Compare(m, r, r, m)));
  DTYPE(int32_t, uint32_t, "dtype uint32_t: on A5 this takes half, float, int32_t",
        IN_FUNCTION(Reg::Select(r, r, r, m)));
  DTYPE(int32_t, uint32_t, "dtype uint32_t: on A5 this takes half, float, int32_t",
        IN_FUNCTION(Reg::Arange(r, T(0))));
  DTYPE(bfloat16_t, int32_t, "dtype int32_t: on A5 this takes half, bfloat16_t, float",
        IN_FUNCTION(Reg::Truncate<T, RoundMode::CAST_RINT>(r, r, m)));
  DTYPE(half, int32_t, "dtype int32_t: on A5 this takes half, float",
        IN_FUNCTION(Reg::PairReduceElem<Reg::PairReduce::SUM>(r, r, m)));
  DTYPE(float, half, "dtype half: on A5 this takes float", IN_FUNCTION(Reg::ExpSub(ones, r, r, m)));
}

__global__ __aicore__ void dumps(ARGUMENTS) {
  TABLE(AIC_ONLY);
  VALUE(l1, l0a, "no path: L0A cannot be printed", DumpTensor(v, 0, 1));
}

__global__ __aicore__ void atomic_fixpipe(ARGUMENTS) {
  TABLE(AIC_ONLY);
  VALUE(false, true, "the twin runs atomic modes only for DataCopy and DataCopyPad",
        if (v) SetAtomicAdd<float>();
        Fixpipe(y, l0c, {16, 16, 16, 16, false}));
}

__global__ __aicore__ void allocators_and_assertions(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(8, 4, "the buffer at UB+16 is not aligned to 32 bytes", LocalMemAllocator first;
        first.Alloc<float>(v), first.Alloc<float>(8));
  VALUE(Hardware::L1, Hardware::UB, "overlap: UB has a LocalMemAllocator already", LocalMemAllocator first;
        LocalMemAllocator<v> second);
  VALUE(true, false, "overlap: UB has a TPipe already", TPipe pipe; if (v) pipe.Destroy();
        LocalMemAllocator second);
  VALUE(8, 9, "out of bounds: it writes bytes 0 to 36 of the 32 at UB+0", auto part = a;
        part.SetSize(8), Duplicate(part, 0.0f, v));
  VALUE(1, 2, "assertion failed: v < 2", ASSERT(v < 2));
  VALUE(1, 2, "assertion failed: v < 2: v is 2", ascendc_assert(v < 2, "v is %d\n", v));
  VALUE(false, true, "the kernel has stopped itself", if (v) Trap());
  VALUE(0, 2, "out of bounds: it reads bytes 4092 to 4100 of *", DumpTensor(a[1023], 0, v));
}

// A5 allows these.
__global__ __aicore__ void more_vectors_a3(ARGUMENTS) {
  TABLE(AIV_ONLY);
  DTYPE(int16_t, int32_t, "dtype int32_t: on A3 this takes int16_t, uint16_t",
        And(As<T>(b), As<T>(a), As<T>(a), 8));
  VALUE(CMPMODE::EQ, CMPMODE::LT, "dtype int32_t: A3 compares it only with CMPMODE::EQ",
        Compares(As<uint8_t>(b), As<int32_t>(a), 0, v, 64));
  VALUE(true, false, "wrong mode: a mask of lanes needs SetMaskNorm after", SetMaskCount();
        if (v) SetMaskNorm(); Abs(b, a, 8, 1, {}));
  const auto offsets = As<uint32_t>(ub[2048]);
  VALUE(16383, 16384, "count is 16384, outside 0 to 16383", Duplicate(offsets, 0u, v),
        Gather(ub[20480], a, offsets, 0, v));
  VALUE(b, a, "overlap: the source and the target share memory", Silu(v, a, 8));
  VALUE(992, 1000, "overflow: the buffers leave no room for its intermediates",
        Tanh(a, a, As<uint8_t>(b[v]), 8));
  VALUE(16, 17, "scalarValue is 17, outside 0 to 16",
        ShiftLeft(As<int16_t>(b), As<int16_t>(a), int16_t{v}, 8));
  DTYPE(uint32_t, float, "dtype float: on A3 this takes uint16_t, uint32_t", Duplicate(offsets, 0u, 8),
        Gatherb(As<T>(b), As<T>(a), offsets, 1, {}));
}

__global__ __aicore__ void activations_a5(ARGUMENTS) {
  TABLE(AIV_ONLY);
  VALUE(false, true, "the twin runs this high-level call only on A3", if (v) Silu(b, a, 8));
}

__global__ __aicore__ void broadcast_a3(ARGUMENTS) {
  TABLE(AIV_ONLY);
  TPipe pipe;
  TBuf<VECCALC> taken;
  pipe.InitBuffer(taken, 191 * 1024);
  const auto spread = [&](const LocalTensor<float>& dst, uint32_t rows, uint32_t columns) {
    const uint32_t to[] = {rows, columns}, from[] = {rows, 1};
    Broadcast<float, 2, 1>(dst, a, to, from);
  };
  VALUE(2, 1, "the twin broadcasts only * from 2 to 255 elements *", spread(b, v, 8));
  VALUE(255, 256, "the twin broadcasts only * from 2 to 255 elements *", spread(ub[1024], v, 8));
  VALUE(8, 12, "the twin broadcasts only * to rows of whole blocks", spread(b, 2, v));
  VALUE(8, 4, "dst at UB+4112 is not aligned to 32 bytes", spread(b[v], 2, 8));
  VALUE(8, 0, "overlap: the source and the target share memory", spread(a[v], 2, 8));
  VALUE(512, 544, "overflow: the buffers leave no room for its intermediates", pipe.InitBuffer(taken, v),
        spread(b, 2, 8));
}

__global__ __aicore__ void into_l1(ARGUMENTS) {
  TABLE(AIC_ONLY);
  const auto matrix = Global<half>(input);
  const auto load = [&](Nd2NzParams p) { DataCopy(l1, matrix, p); };
  const Nd2NzParams one(1, 1, 16, 0, 16, 1, 1, 0);
  VALUE(l1, l0a, "dst lies in L0A, not in L1", DataCopy(v, matrix, one));
  VALUE(16, 8, "dst at L1+16 is not aligned to 32 bytes", DataCopy(l1[v], matrix, one));
  VALUE(matrix, GlobalTensor<half>(), "a tensor has no memory", DataCopy(l1, v, one));
  VALUE(4095, 4096, "ndNum is 4096, outside 0 to 4095", load({v, 1, 16, 0, 16, 1, 1, 16}));
  VALUE(16384, 16385, "nValue is 16385, outside 0 to 16384", load({0, v, 16, 0, 16, 1, 1, 0}));
  VALUE(65535, 65536, "dValue is 65536, outside 0 to 65535", load({0, 1, v, 0, 16, 1, 1, 0}));
  VALUE(65535, 65536, "srcNdMatrixStride is 65536, outside 0 to 65535", load({1, 1, 16, v, 16, 1, 1, 0}));
  VALUE(1, 0, "srcDValue is 0, outside 1 to 65535", load({1, 1, 1, 0, v, 1, 1, 0}));
  VALUE(1, 0, "dstNzC0Stride is 0, outside 1 to 16384", load({1, 1, 16, 0, 16, v, 1, 0}));
  VALUE(16384, 16385, "dstNzC0Stride is 16385, outside 1 to 16384", load({1, 1, 16, 0, 16, v, 1, 0}));
  VALUE(1, 0, "dstNzNStride is 0, outside 1 to 16384", load({1, 1, 16, 0, 16, 1, v, 0}));
  VALUE(16384, 16385, "dstNzNStride is 16385, outside 1 to 16384", load({1, 1, 16, 0, 16, 1, v, 0}));
  VALUE(16384, 16385, "dstNzMatrixStride is 16385, outside 0 to 16384", load({2, 1, 16, 0, 16, 1, 1, v}));
  VALUE(2, 1, "overlap: two blocks share a target", load({1, 2, 32, 0, 32, v, 1, 0}));
  VALUE(2, 1, "overlap: two blocks share a target", load({1, 2, 32, 0, 32, 1, v, 0}));
  VALUE(64, 48, "overlap: two blocks share a target", load({2, 2, 32, 64, 32, 2, 1, v}));
  VALUE(0, 16, "overlap: two blocks share a target", load({2, 2, 32, 64, 32, 2, 1, v}));
  DTYPE(int32_t, int64_t, "an element's size is 8, outside 1 to 4",
        DataCopy(As<T>(l1), Global<T>(input), one));

  VALUE(l1, As<half>(l0c), "dst lies in L0C, not in L1", Fill(v, {1, 1, 0, 0}));
  VALUE(16, 8, "dst at L1+16 is not aligned to 32 bytes", Fill(l1[v], {1, 1, 0, 0}));
  VALUE(32767, 32768, "repeatTimes is 32768, outside 0 to 32767", Fill(l1, {v, 0, 0, 0}));
  VALUE(32767, 32768, "blockNum is 32768, outside 0 to 32767", Fill(l1, {0, v, 0, 0}));
  VALUE(1, 1 << 27, "blockNum is 134217728, outside 0 to 32767", Fill(l1, {1, v, 0, 0}));
  VALUE(32767, 32768, "dstGap is 32768, outside 0 to 32767", Fill(l1, {1, 1, v, 0}));
  DTYPE(int16_t, int8_t, "dtype int8_t: on A? this takes half, bfloat16_t, float, int16_t, uint16_t, *",
        Fill(As<T>(l1), {1, 1, 0, 0}));
}

__global__ __aicore__ void load_data(ARGUMENTS) {
  TABLE(AIC_ONLY);
  const LoadData2DParams one(0, 1, 1, 0, 0, false, 0);
  VALUE(l0b, l1, "dst lies in L1, not in L0A", LoadData(v, l1, one));
  VALUE(l1, l0b, "src lies in L0B, not in L1", LoadData(l0a, v, one));
  VALUE(16, 8, "src at L1+16 is not aligned to 32 bytes", LoadData(l0a, l1[v], one));
  DTYPE(float, int64_t, "an element's size is 8, outside 1 to 4", LoadData(As<T>(l0a), As<T>(l1), one));
  VALUE(0, 1, "addrMode is 1, outside 0 to 0", LoadData(l0a, l1, {0, 1, 1, 0, 0, false, v}));
  // L0A holds 128 fractals, so 255 cannot be tried.
  VALUE(128, 256, "repeatTimes is 256, outside 0 to 255", LoadData(l0a, l1, {0, v, 1, 0, 0, false, 0}));
  VALUE(65535, 65536, "* startIndex* is 65536, outside 0 to 65535",
        LoadData(l0a, l1, {v, 0, 1, 0, 0, false, 0}));
  VALUE(65535, 65536, "* srcStride* is 65536, outside 0 to 65535",
        LoadData(l0a, l1, {0, 1, v, 0, 0, false, 0}));
  DTYPE(int16_t, float, "dtype float: on A? this takes half, bfloat16_t, int16_t, uint16_t",
        LoadData(As<T>(l0a), As<T>(l1), {0, 1, 1, 0, 0, true, 0}));
}

__global__ __aicore__ void load_data_a3(ARGUMENTS) {
  TABLE(AIC_ONLY);
  VALUE(65535, 65536, "* dstGap is 65536, outside 0 to 65535", LoadData(l0a, l1, {0, 1, 1, 0, v, false, 0}));
}

__global__ __aicore__ void load_data_3d_a3(ARGUMENTS) {
  TABLE(AIC_ONLY);
  auto one = Matrix<half>(32, 32);
  const auto load = [&] { LoadData(l0a, l1, one); };
  VALUE(l0b, l1, "dst lies in L1, not in L0A", LoadData(v, l1, one));
  DTYPE(float, int16_t, "dtype int16_t: on A3 this takes *",
        LoadData(As<T>(l0a), As<T>(l1), Matrix<T>(16, 16)));
  VALUE(1, 3, "the twin runs only a filter of 1 x 1 *", one.filterW = v, load());
  VALUE(0, 1, "the twin runs no padList", one.padList[2] = v, load());
  VALUE(false, true, "the twin runs * without enTranspose into L0A", one.enTranspose = v, load());
  VALUE(false, true, "uninitialised: no SetFmatrix has described *", one.fMatrixCtrl = v, load());
  VALUE(32767, 32768, "l1W is 32768, outside 1 to 32767", one.l1W = v, one.kExtension = 0, load());
  VALUE(32767, 32768, "l1H is 32768, outside 1 to 32767", one.l1H = v, one.kExtension = 0, load());
  VALUE(65520, 65536, "channelSize is 65536, outside 0 to 65535", one.channelSize = v, load());
  VALUE(16, 8, "the twin takes * only in whole blocks of 32 bytes", one.kExtension = v, load());
  VALUE(0, 16, "kStartPt + kExtension is 48, outside 0 to 32", one.kStartPt = v, load());
  VALUE(0, 1, "mStartPt + mExtension is 33, outside 0 to 32", one.mStartPt = v, load());
  VALUE(16, 8, "mExtension is 8, not a multiple of 16", one.mExtension = v, load());
}

__global__ __aicore__ void load_data_a5(ARGUMENTS) {
  TABLE(AIC_ONLY);
  VALUE(0, 1, "A5 ignores dstGap", LoadData(l0a, l1, {0, 2, 1, 0, v, false, 0}));
  VALUE(false, true, "the twin runs LoadData3DParamsV2 only on A3, *",
        if (v) LoadData(l0a, l1, Matrix<half>(16, 16)));
  VALUE(l0a, l0b, "A5 ignores startIndex when it transposes into L0B",
        LoadData(v, l1, {1, 2, 1, 0, 0, true, 0}));
  VALUE(1, 2, "A5 multiplies startIndex by srcStride", LoadData(l0a, l1, {1, 2, v, 0, 0, false, 0}));
}

__global__ __aicore__ void load_data_v2_a5(ARGUMENTS) {
  TABLE(AIC_ONLY);
#if __NPU_ARCH__ == 3510
  using P = LoadData2DParamsV2;
  const P one(0, 0, 1, 1, 1, 1, false, 0);
  VALUE(l0b, l1, "dst lies in L1, not in L0A", LoadData(v, l1, one));
  VALUE(256, 128, "dst at L0A+256 is not aligned to 512 bytes", LoadData(l0a[v], l1, one));
  DTYPE(int32_t, int16_t, "dtype int16_t: on A5 this takes *", LoadData(As<T>(l0a), As<T>(l1), one));
  DTYPE(half, float, "the twin transposes only 16-bit types with these parameters",
        LoadData(As<T>(l0a), As<T>(l1), P(0, 0, 2, 2, 2, 2, true, 0)));
  VALUE(255, 256, "the larger of * is 256, outside 0 to 255",
        LoadData(l0a, l1, P(0, 0, v, 0, 1, 1, false, 0)));
  VALUE(255, 256, "the larger of * is 256, outside 0 to 255",
        LoadData(l0a, l1, P(0, 0, 0, v, 1, 1, false, 0)));
  VALUE(0, -1, "srcStride is -1, outside 0 to *", LoadData(l0a, l1, P(0, 0, 1, 1, v, 1, false, 0)));
  VALUE(65535, 65536, "dstStride is 65536, outside 0 to 65535",
        LoadData(l0a, l1, P(0, 0, 1, 1, 1, v, false, 0)));
  VALUE(3, 2, "overlap: dstStride is shorter *", LoadData(l0a, l1, P(0, 0, 3, 2, 3, v, false, 0)));
  VALUE(3, 2, "overlap: dstStride is shorter *", LoadData(l0a, l1, P(0, 0, 2, 3, 2, v, true, 0)));
#endif
}

__global__ __aicore__ void load_data_with_transpose(ARGUMENTS) {
  TABLE(AIC_ONLY);
  const auto to = As<int8_t>(l0b), from = As<int8_t>(l1);
  const auto load = [&](LoadData2dTransposeParams p) { LoadDataWithTranspose(to, from, p); };
  const LoadData2dTransposeParams one(0, 1, 1, 0, 0);
  VALUE(to, from, "dst lies in L1, not in L0B", LoadDataWithTranspose(v, from, one));
  VALUE(512, 256, "dst at L0B+256 is not aligned to 512 bytes", LoadDataWithTranspose(to[v], from, one));
  VALUE(32, 16, "src at L1+16 is not aligned to 32 bytes", LoadDataWithTranspose(to, from[v], one));
  DTYPE(uint8_t, int16_t, "dtype int16_t: on A? this takes int8_t, uint8_t",
        LoadDataWithTranspose(As<T>(to), As<T>(from), one));
  // L0B holds 64 squares, so 255 cannot be tried.
  VALUE(64, 256, "repeatTimes is 256, outside 0 to 255", load({0, v, 1, 1, 0}));
  VALUE(65535, 65536, "the largest of * is 65536, outside 0 to 65535", load({v, 0, 1, 0, 0}));
  VALUE(65535, 65536, "the largest of * is 65536, outside 0 to 65535", load({0, 1, v, 0, 0}));
  VALUE(65535, 65536, "the largest of * is 65536, outside 0 to 65535", load({0, 1, 1, v, 0}));
  VALUE(65535, 65536, "the largest of * is 65536, outside 0 to 65535", load({0, 0, 1, 0, v}));
  VALUE(2, 1, "overlap: two fractals share a target", load({0, 3, 1, 0, v}));
}

__global__ __aicore__ void mmad(ARGUMENTS) {
  TABLE(AIC_ONLY);
  MmadParams one(16, 16, 16, 0, false, true);
  VALUE(l0c, As<float>(l1), "dst lies in L1, not in L0C", Mmad(v, l0a, l0b, one));
  VALUE(l0a, l0b, "fm lies in L0B, not in L0A", Mmad(l0c, v, l0b, one));
  VALUE(l0b, l0a, "filter lies in L0A, not in L0B", Mmad(l0c, l0a, v, one));
  VALUE(256, 128, "dst at L0C+512 is not aligned to 1024 bytes", Mmad(l0c[v], l0a, l0b, one));
  VALUE(256, 128, "fm at L0A+256 is not aligned to 512 bytes", Mmad(l0c, l0a[v], l0b, one));
  VALUE(256, 128, "filter at L0B+256 is not aligned to 512 bytes", Mmad(l0c, l0a, l0b[v], one));
  DTYPE(float, int32_t, "dtype int32_t: on A? this takes half, bfloat16_t, float, int8_t",
        Mmad(l0c, As<T>(l0a), As<T>(l0b), one));
  DTYPE(half, bfloat16_t, "dtype bfloat16_t: on A? this takes half", Mmad(l0c, l0a, As<T>(l0b), one));
  DTYPE(float, half, "dtype half: on A? this takes float", Mmad(As<T>(l0c), l0a, l0b, one));
  DTYPE(int32_t, float, "dtype float: on A? this takes int32_t",
        Mmad(As<T>(l0c), As<int8_t>(l0a), As<int8_t>(l0b), one));
  const auto multiply = [&](MmadParams p) { Mmad(l0c, l0a, l0b, p); };
  VALUE(4095, 4096, "the largest of * is 4096, outside 0 to 4095", multiply({v, 0, 16, 0, false, true}));
  VALUE(4095, 4096, "the largest of * is 4096, outside 0 to 4095", multiply({0, v, 16, 0, false, true}));
  VALUE(4095, 4096, "the largest of * is 4096, outside 0 to 4095", multiply({0, 16, v, 0, false, true}));
  VALUE(2, 1, "m = 1 switches the cube to GEMV, which the twin does not run", one.m = v, multiply(one));
  VALUE(2, 1, "unitFlag is 1, not 0, 2 or 3", one.unitFlag = v, multiply(one));
  VALUE(false, true, "the twin runs neither cmatrixSource *", one.cmatrixSource = v, multiply(one));
  VALUE(false, true, "the twin runs neither * kDirectionAlign", one.kDirectionAlign = v, multiply(one));
}

__global__ __aicore__ void int4_a3(ARGUMENTS) {
  TABLE(AIC_ONLY);
  VALUE(64, 63, "k is 63, not a multiple of 2",
        Mmad(As<int32_t>(l0c), As<int4b_t>(l0a), As<int4b_t>(l0b), MmadParams(16, 16, v, 0, false, true)));
  DTYPE(int8_t, int4b_t, "dtype int4b_t: the twin runs it only in Mmad, so move it as bytes",
        LoadData(As<T>(l0a), As<T>(l1), LoadData2DParams(0, 1, 1, 0, 0, false, 0)));
}

__global__ __aicore__ void fixpipe(ARGUMENTS) {
  TABLE(AIC_ONLY);
  const auto rows = [&](FixpipeParamsV220 p) { Fixpipe(y, l0c, p); };
  const auto fractals = [&]<typename T>(const twin::Tensor<T>& dst, FixpipeParamsV220 p) {
    if (std::is_same_v<T, half>) p.quantPre = F322F16;
    Fixpipe<T, float, CFG_NZ>(dst, l0c, p);
  };
  FixpipeParamsV220 one(16, 16, 16, 16, false);
  VALUE(l0c, As<float>(l1), "src lies in L1, not in L0C", Fixpipe(y, v, one));
  VALUE(16, 8, "src at L0C+32 is not aligned to 64 bytes", Fixpipe(y, l0c[v], one));
  VALUE(l1, l0a, "dst lies in L0A, not in L1", fractals(v, one));
  VALUE(16, 8, "dst at L1+16 is not aligned to 32 bytes", fractals(l1[v], one));
  VALUE(8, 4, "dst at y+16 is not aligned to 32 bytes", fractals(y[v], one));
  VALUE(true, false, "the twin writes L1 only with CFG_NZ, *", one.quantPre = F322F16,
        v ? fractals(l1, one) : Fixpipe(l1, l0c, one));
  DTYPE(half, int32_t, "dtype int32_t: on A? this takes half, bfloat16_t", fractals(As<T>(l1), one));
  DTYPE(float, half, "dtype half: on A? this takes float, int32_t", Fixpipe(y, As<T>(l0c), one));
  DTYPE(int32_t, float, "dtype float: on A? this takes int32_t",
        Fixpipe(Global<T>(output), As<int32_t>(l0c), one));
  DTYPE(float, int32_t, "dtype int32_t: on A? this takes half, bfloat16_t, float",
        Fixpipe(Global<T>(output), l0c, one));
  VALUE(F322F16, NoQuant, "quantPre does not give half", one.quantPre = v,
        Fixpipe(Global<half>(output), l0c, one));
  VALUE(NoQuant, F322BF16, "quantPre does not give float", one.quantPre = v, rows(one));
  VALUE(0, 4, "unitFlag is 4, not 0, 2 or 3", one.unitFlag = v, rows(one));
  VALUE(1, 2, "the twin runs only an ndNum of 1", rows({16, 16, 16, 16, false, NoQuant, 0, v, 1, 256, 0}));
  VALUE(false, true, "the twin does not run isChannelSplit", one.isChannelSplit = v, fractals(y, one));
  VALUE(4080, 4096, "nSize is 4096, outside 0 to 4095", rows({v, 0, 16, 4096, false}));
  VALUE(16, 24, "nSize is 24, not a multiple of 16", fractals(y, {v, 16, 16, 256, false}));
  VALUE(8192, 8193, "mSize is 8193, outside 0 to 8192", rows({0, v, 16, 16, false}));
  VALUE(65535, 65536, "mSize is 65536, outside 0 to 65535", fractals(y, {0, v, 16, 16, false}));
  VALUE(65535, 65536, "srcStride is 65536, outside 0 to 65535", rows({16, 16, v, 16, false}));
  VALUE(16, 15, "overlap: dstStride is shorter than what it steps over", rows({16, 2, 16, v, false}));
  VALUE(1, 0, "overlap: dstStride is shorter than what it steps over", rows({16, 1, 16, v, false}));
}

#if __NPU_ARCH__ == 3510
constexpr FixpipeConfig kToUb{CO2Layout::ROW_MAJOR, true};

template <typename T, typename U>
__aicore__ inline void Share(const LocalTensor<T>& dst, const LocalTensor<U>& src,
                             FixpipeParamsArch3510<> p = {16, 16, 16, 16}, uint32_t split = 1) {
  p.dualDstCtl = split;
  Fixpipe<T, U, kToUb>(dst, src, p);
}
#else
// A3 has no such path, and never launches these tables.
#define Share(...)
#endif

__global__ __aicore__ void fixpipe_to_the_ub_a5(ARGUMENTS) {
  TABLE(MIX_AIC_1_2);
  if ASCEND_IS_AIV
    return;
  VALUE(1, 2, "the twin runs these parameters only * dualDstCtl = 1", Share(a, l0c, {32, 16, 16, 32}, v));
  VALUE(16, 8, "src at L0C+32 is not aligned to 64 bytes", Share(a, l0c[v]));
  VALUE(8, 4, "dst at UB+16 is not aligned to 32 bytes", Share(a[v], l0c));
  VALUE(a, As<float>(l1), "dst lies in L1, not in UB", Share(v, l0c));
  DTYPE(int32_t, half, "dtype half: on A5 this takes float, int32_t", Share(As<T>(a), As<T>(l0c)));
  DTYPE(float, half, "dtype half: on A5 this takes float", Share(As<T>(a), l0c));
  VALUE(4080, 4096, "nSize is 4096, outside 0 to 4095", Share(a, l0c, {v, 0, 16, 4096}));
  VALUE(16, 24, "nSize is 24, not a multiple of 16", Share(a, l0c, {v, 16, 16, 32}));
  VALUE(65534, 65536, "* mSize * is 65536, outside 0 to 65535", Share(a, l0c, {0, v, 16, 16}));
  VALUE(2, 3, "mSize is 3, not a multiple of 2", Share(a, l0c, {16, v, 16, 16}));
  VALUE(65535, 65536, "* srcStride is 65536, outside 0 to 65535", Share(a, l0c, {16, 16, v, 16}));
  VALUE(16, 8, "overlap: dstStride is shorter than what it steps over", Share(a, l0c, {16, 16, 16, v}));
}

__global__ __aicore__ void fixpipe_between_cores_a5(ARGUMENTS) {
  TABLE(MIX_AIC_1_2);
  VALUE(true, false, "wrong kind of core: this one has no pipe FIX", if (ASCEND_IS_AIC == v) Share(a, l0c));
  // The vector cores end with their flag, unless they wait for the cube's answer.
  const auto handOver = [&](bool answered) {
    if ASCEND_IS_AIC {
      CrossCoreWaitFlag<2, PIPE_FIX>(0);
      Share(a, l0c);
      if (answered) CrossCoreSetFlag<2, PIPE_FIX>(1);
    } else {
      CrossCoreSetFlag<2, PIPE_V>(0);
      if (answered) CrossCoreWaitFlag<2, PIPE_V>(1);
    }
  };
  VALUE(true, false, "race between cores: vector core 0 has ended", handOver(v));
}

__global__ __aicore__ void fixpipe_with_one_vector_core_a5(ARGUMENTS) {
  TABLE(MIX_AIC_1_1);
  if ASCEND_IS_AIV
    return;
  VALUE(false, true, "wrong kind of core: this cube core has no two vector cores", if (v) Share(a, l0c));
}

__global__ __aicore__ void events_and_flags(ARGUMENTS) {
  TABLE(MIX_AIV_1_0);
  // 6 and 7 are reserved.
  VALUE(5, 8, "the event id is 8, outside 0 to 7", SetFlag<V_S>(v), WaitFlag<V_S>(v));
  VALUE(0, -1, "the event id is -1, outside 0 to 7", SetFlag<V_S>(0), WaitFlag<V_S>(v));
  VALUE(MTE2_V, MTE2_MTE1, "wrong kind of core: this one has no pipe MTE1", Order<v>());
  VALUE(PIPE_V, PIPE_M, "wrong kind of core: this one has no pipe M", PipeBarrier<v>());
  const auto set = CrossCoreSetFlag<0, PIPE_V>, wait = CrossCoreWaitFlag<0, PIPE_V>;
  VALUE(15, 16, "flagId is 16, outside 0 to 15", set(v), wait(15));
  VALUE(15, 16, "flagId is 16, outside 0 to 15", set(15), wait(v));
}

__global__ __aicore__ void flags_a5(ARGUMENTS) {
  TABLE(MIX_AIV_1_0);
  CrossCoreSetFlag<0, PIPE_V>(0);
  VALUE(0, 3, "modeId is 3, outside 0 to 2", CrossCoreWaitFlag<v, PIPE_V>(0));
  VALUE(PIPE_V, PIPE_ALL, "a flag cannot be awaited on PIPE_ALL", CrossCoreWaitFlag<0, v>(0));
  VALUE(PIPE_V, PIPE_FIX, "wrong kind of core: this one has no pipe FIX", CrossCoreWaitFlag<0, v>(0));
}

__global__ __aicore__ void mixed_cores(ARGUMENTS) {
  TABLE(MIX_AIC_1_2);
  VALUE(2, 3, "modeId is 3, outside 0 to 2", CrossCoreSetFlag<v, PIPE_MTE2>(0),
        CrossCoreWaitFlag<v, PIPE_MTE2>(0));
  VALUE(false, true, "wrong kind of core: SyncAll<true> is for vector cores", SyncAll<v>());
}

__global__ __aicore__ void pipes(ARGUMENTS) {
  TABLE(AIV_ONLY);
  TPipe pipe;
  TBuf<VECCALC> buffer;
  TQue<VECIN, 1> queue;
  pipe.InitBuffer(buffer, 64);
  VALUE(false, true, "the kernel has made no TPipe", if (v) pipe.Destroy(); GetTPipePtr());
  VALUE(32, 16, "out of bounds, or not aligned: bytes 16 to 48 of a TBuf of 64",
        buffer.GetWithOffset<float>(8, v));
  VALUE(8, 9, "out of bounds, or not aligned: bytes 32 to 68 of a TBuf of 64",
        buffer.GetWithOffset<float>(v, 32));
  VALUE(1, 0, "num is 0, outside 1 to 64", pipe.InitBuffer(queue, v, 32));
  VALUE(63, 64, "the number of buffers is 65, outside 1 to 64", pipe.InitBuffer(queue, v, 32));
  VALUE(8, 9, "the number of tensors held at this position is 9, outside 1 to 8",
        pipe.InitBuffer(queue, 9, 32);
        for (int i = 0; i < v; ++i) queue.AllocTensor<float>());
  VALUE(8, 9, "all eight events between these two pipes are in use",
        for (int i = 0; i < v; ++i) pipe.AllocEventID<V_S>());
}

__global__ __aicore__ void queues(ARGUMENTS) {
  TABLE(AIV_ONLY);
  TPipe pipe;
  TQue<VECIN, 2> queue;
  pipe.InitBuffer(queue, 4, 32);
  const auto pass = [&](int in, int out) {
    for (int i = 0; i < in; ++i) queue.EnQue(queue.AllocTensor<float>());
    for (int i = 0; i < out; ++i) queue.DeQue<float>();
  };
  VALUE(2, 3, "overflow: the queue's depth is 2", pass(v, v));
  VALUE(1, 2, "the queue is empty", pass(1, v));
  auto held = queue.AllocTensor<float>();
  VALUE(held, b, "the tensor is not one that this queue has handed out", queue.EnQue(v), pass(0, 1));
  VALUE(1, 2, "the tensor is not one that this queue has handed out",
        for (int i = 0; i < v; ++i) queue.FreeTensor(held));
}
