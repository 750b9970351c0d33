// High-level activations, each as the instructions that it takes on A3. A5 has other code for them.
#pragma once

#include "ascendc/vector.h"
#include "others/pipe.h"

namespace twin {

inline void RequireA3(const Call& call) {
  if (__NPU_ARCH__ != 2201) Refuse(call, "the twin runs this high-level call only on A3");
}

// Calls `step(first, count, room)` for as many elements at a time as `scratch` has room for, at `bytes` each.
template <typename Step>
inline void InRounds(const Call& call, const View& scratch, uint32_t bytes, uint32_t total, Step step) {
  RequireA3(call);
  const uint32_t room = (scratch.end - scratch.address) / bytes / 32 * 32;
  if (room == 0) Refuse(call, "overflow: the buffers leave no room for its intermediates");
  for (uint32_t first = 0; first < total; first += room)
    step(first, total - first < room ? total - first : room, room);
}

// Each step needs the one before it.
template <typename... Steps>
inline void InOrder(Steps... steps) {
  ((steps(), AscendC::PipeBarrier<PIPE_V>()), ...);
}

// (e - 1) / (e + 1), where e is exp(2x). Beyond 8.8, a float's tanh is 1.
inline void TanhOfFloats(const AscendC::LocalTensor<float>& y, const AscendC::LocalTensor<float>& x,
                         const AscendC::LocalTensor<float>& e, int32_t n) {
  using namespace AscendC;
  InOrder([&] { Mins(e, x, 8.8f, n); }, [&] { Maxs(e, e, -8.8f, n); }, [&] { Muls(e, e, 2.0f, n); },
          [&] { Exp(e, e, n); }, [&] { Adds(y, e, -1.0f, n); }, [&] { Adds(e, e, 1.0f, n); },
          [&] { Div(y, y, e, n); });
}

// 1 + exp(-x), without a barrier after it.
template <typename T>
inline void SigmoidDivisor(const AscendC::LocalTensor<T>& y, const AscendC::LocalTensor<T>& x, int32_t n) {
  InOrder([&] { AscendC::Muls(y, x, T(-1), n); }, [&] { AscendC::Exp(y, y, n); });
  AscendC::Adds(y, y, T(1), n);
}

}  // namespace twin

namespace AscendC {

template <typename T, bool isReuseSource = false>
inline void Tanh(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                 const LocalTensor<uint8_t>& sharedTmpBuffer, const uint32_t calCount) {
  const auto scratch = sharedTmpBuffer.ReinterpretCast<float>();
  twin::InRounds("Tanh", scratch.TwinView(), sizeof(T) == 2 ? 8 : 4, calCount,
                 [&](uint32_t first, uint32_t n, uint32_t room) {
                   if constexpr (std::is_same_v<T, float>) {
                     twin::TanhOfFloats(dst[first], src[first], scratch, n);
                   } else {
                     twin::InOrder([&] { Cast(scratch, src[first], RoundMode::CAST_NONE, n); });
                     twin::TanhOfFloats(scratch, scratch, scratch[room], n);
                     twin::InOrder([&] { Cast(dst[first], scratch, RoundMode::CAST_NONE, n); });
                   }
                 });
}

template <typename T, bool isReuseSource = false>
inline void Tanh(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t calCount) {
  Tanh(dst, src, LocalTensor<uint8_t>(GetTPipePtr()->TwinStack()), calCount);
}

template <typename T, bool isReuseSource = false>
inline void Sigmoid(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                    const LocalTensor<uint8_t>& sharedTmpBuffer, const uint32_t calCount) {
  const auto ones = sharedTmpBuffer.ReinterpretCast<T>();
  twin::InRounds("Sigmoid", ones.TwinView(), sizeof(T), calCount, [&](uint32_t first, uint32_t n, uint32_t) {
    PipeBarrier<PIPE_V>();
    twin::SigmoidDivisor(dst[first], src[first], n);
    twin::InOrder([&] { Duplicate(ones, T(1), n); }, [&] { Div(dst[first], ones, dst[first], n); });
  });
}

template <typename T, bool isReuseSource = false>
inline void Sigmoid(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t calCount) {
  Sigmoid(dst, src, LocalTensor<uint8_t>(GetTPipePtr()->TwinStack()), calCount);
}

template <typename T, bool isReuseSource = false>
inline void Silu(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t dataSize) {
  const twin::Call call("Silu");
  twin::RequireA3(call);
  if (dst.TwinView().address == src.TwinView().address)
    twin::Refuse(call, "overlap: the source and the target share memory");
  twin::InOrder([&] { twin::SigmoidDivisor(dst, src, dataSize); }, [&] { Div(dst, src, dst, dataSize); });
}

}  // namespace AscendC
