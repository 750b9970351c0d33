// Buffered transfers between global memory and the vector unit.
#pragma once

#include "common/buffers.h"
#include "common/global.h"

namespace k3 {

// In the UB each row starts on a block, `ubGap` blocks after the end of the last one.
__aicore__ inline DataCopyExtParams CopyOf(const GmRows& rows, uint32_t sourceGap, uint32_t targetGap) {
  // One long burst is faster than many short ones.
  if (sourceGap == 0 && targetGap == 0 && rows.bytes % kBlockBytes == 0) {
    return DataCopyExtParams(1, rows.count * rows.bytes, 0, 0, 0);
  }
  return DataCopyExtParams(static_cast<uint16_t>(rows.count), rows.bytes, sourceGap, targetGap, 0);
}

// Fills each row's last block with zeros.
__aicore__ inline void CopyIn(const LocalTensor<uint8_t>& target, const GmRows& source, uint32_t ubGap = 0) {
  const uint8_t padding = (kBlockBytes - source.bytes % kBlockBytes) % kBlockBytes;
  DataCopyPad(target, source.data, CopyOf(source, source.Gap(), ubGap),
              DataCopyPadExtParams<uint8_t>(padding != 0, 0, padding, 0));
}

__aicore__ inline void CopyOut(const GmRows& target, const LocalTensor<uint8_t>& source, uint32_t ubGap = 0) {
  DataCopyPad(target.data, source, CopyOf(target, ubGap, target.Gap()));
}

// From float32 or bfloat16.
__aicore__ inline void ToFloats(const LocalTensor<float>& target, const LocalTensor<uint8_t>& source,
                                uint32_t elementBytes, uint32_t count) {
  if (elementBytes == sizeof(float)) {
    DataCopy(target, source.ReinterpretCast<float>(), count);
  } else {
    Cast(target, source.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
  }
}

// Like a TQue at VECIN, and OutQueue like one at VECOUT, but in buffers that are placed at compile time.
template <typename Slots, int32_t FirstEvent = 0>
class InQueue : public Channel<Slots, HardEvent::MTE2_V, HardEvent::V_MTE2, FirstEvent> {
 public:
  __aicore__ inline void Request(const GmRows& source) {
    CopyIn(this->template Acquire<uint8_t>(), source);
    this->Publish();
  }

  // Takes `count` elements of the oldest request as floats.
  __aicore__ inline void Unpack(const LocalTensor<float>& target, uint32_t elementBytes, uint32_t count) {
    ToFloats(target, this->template Receive<uint8_t>(), elementBytes, count);
    this->Release();
  }

  // Rows of whole blocks, in as many slots as they need.
  __aicore__ inline void Load(const LocalTensor<float>& target, const GmRows& source, uint32_t elementBytes) {
    const uint32_t width = source.bytes / elementBytes;
    const uint32_t step = Slots::kBytes / source.bytes;
    for (uint32_t row = 0; row < source.count; row += step) {
      const uint32_t rows = Lesser(step, source.count - row);
      Request(source.Slice(row, rows));
      Unpack(target[row * width], elementBytes, rows * width);
    }
  }
};

template <typename Slots, int32_t FirstEvent = 0>
class OutQueue : public Channel<Slots, HardEvent::V_MTE3, HardEvent::MTE3_V, FirstEvent> {
 public:
  // Sends the slot that was acquired last.
  __aicore__ inline void Send(const GmRows& target, uint32_t ubGap = 0) {
    this->Publish();
    CopyOut(target, this->template Receive<uint8_t>(), ubGap);
    this->Release();
  }

  // Rows of whole blocks, as float32 or rounded to bfloat16.
  __aicore__ inline void Store(const GmRows& target, const LocalTensor<float>& source,
                               uint32_t elementBytes) {
    const uint32_t width = target.bytes / elementBytes;
    const uint32_t step = Slots::kBytes / target.bytes;
    for (uint32_t row = 0; row < target.count; row += step) {
      const uint32_t rows = Lesser(step, target.count - row);
      if (elementBytes == sizeof(float)) {
        DataCopy(this->template Acquire<float>(), source[row * width], rows * width);
      } else {
        Cast(this->template Acquire<bfloat16_t>(), source[row * width], RoundMode::CAST_RINT, rows * width);
      }
      Send(target.Slice(row, rows));
    }
  }

  __aicore__ inline void StoreZeros(const GmRows& target) {
    const uint32_t step = Slots::kBytes / target.bytes;
    for (uint32_t row = 0; row < target.count; row += step) {
      const uint32_t rows = Lesser(step, target.count - row);
      Duplicate(this->template Acquire<float>(), 0.0f, rows * target.bytes / sizeof(float));
      Send(target.Slice(row, rows));
    }
  }
};

}  // namespace k3
