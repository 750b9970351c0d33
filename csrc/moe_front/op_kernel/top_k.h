// One token's choice of experts, on one vector core. The cubes work meanwhile, for longer than this takes.
#pragma once

#include "tensors.h"

namespace k3 {
namespace front {

class TopK {
 public:
  __aicore__ inline TopK(const Tensors& tensors, const Tiling& t, Queues& queues)
      : tensors_(tensors), t_(t), queues_(queues), count_(t.router.width) {}

  __aicore__ inline void Run(uint32_t token) {
    // 1. logits = the sum of the cubes' parts
    const Floats logits = AddParts(token);
    // 2. scores = sigmoid(logits), and keys = scores + bias
    Score(logits);
    // 3. The experts are those of the largest keys. Among equals, the lowest number wins.
    float sum = 0;
    for (uint32_t rank = 0; rank < t_.topK; ++rank) sum += TakeBest(rank);
    // 4. weights = scale * scores / sum of the chosen scores
    const float factor = t_.renormalizes ? t_.scale / (sum + 1e-20f) : t_.scale;
    Muls(queues_.small.Acquire<float>(), weights_, factor, t_.topK);
    queues_.small.Send(tensors_.Weights().Slice(token, 1));
    Adds(queues_.small.Acquire<int32_t>(), experts_, 0, t_.topK);
    queues_.small.Send(tensors_.Experts().Slice(token, 1));
  }

 private:
  __aicore__ inline Floats AddParts(uint32_t token) {
    const uint32_t bytes = count_ * sizeof(float), pitch = DivideUp(count_, kBlockFloats) * kBlockFloats;
    queues_.in.Request({tensors_.LogitParts().Slice(token, 1).data, t_.router.parts, bytes, bytes});
    queues_.in.Request(tensors_.Bias());
    const Floats parts = queues_.in.Receive<float>(), logits = queues_.out.Acquire<float>();
    DataCopy(logits, parts, pitch);
    Barrier();
    for (uint32_t part = 1; part < t_.router.parts; ++part) {
      Add(logits, logits, parts[part * pitch], count_);
      Barrier();
    }
    queues_.in.Release();
    queues_.out.Send(tensors_.Logits().Slice(token, 1));
    return logits;
  }

  __aicore__ inline void Score(const Floats& logits) {
    const uint32_t padded = DivideUp(count_, kRepeatFloats) * kRepeatFloats;
    // A comparison reads whole repeats. These ones are also the sigmoid's numerators.
    Duplicate(keys_, 1.0f, padded);
    Muls(scores_, logits, -1.0f, count_);
    Barrier();
    Exp(scores_, scores_, count_);
    Barrier();
    Adds(scores_, scores_, 1.0f, count_);
    Barrier();
    Div(scores_, keys_, scores_, count_);
    Barrier();
    Add(keys_, scores_, queues_.in.Receive<float>(), count_);
    queues_.in.Release();
    Barrier();
    // NaN and -inf rank last, but above the taken ones. So a token's experts always exist and differ.
    const LocalTensor<uint8_t> isNumber = Work::Get<uint8_t>();
    Compares(isNumber, keys_, kLast, CMPMODE::GT, padded);
    Barrier();
    Select(keys_, isNumber, keys_, kLast, SELMODE::VSEL_TENSOR_SCALAR_MODE, count_);
    Barrier();
  }

  // Returns its score.
  __aicore__ inline float TakeBest(uint32_t rank) {
    ReduceMax(residual::Scalars::Get(), keys_, Work::Get(), count_, true);
    residual::ScalarAwaitsVector();
    // Whatever the reduction gives, no address and no expert is out of range.
    const uint32_t expert = Lesser(residual::Scalars::Get<uint32_t>().GetValue(1), count_ - 1);
    const float score = scores_.GetValue(expert);
    keys_.SetValue(expert, kTaken);
    weights_.SetValue(rank, score);
    experts_.SetValue(rank, static_cast<int32_t>(expert));
    residual::VectorAwaitsScalar();
    return score;
  }

  static constexpr float kLast = -1e38f, kTaken = -2e38f;

  const Tensors& tensors_;
  const Tiling& t_;
  Queues& queues_;
  const uint32_t count_;  // of experts
  const Floats scores_ = Values::Get(), keys_ = Factors::Get(), weights_ = Choice::Get(0);
  const LocalTensor<int32_t> experts_ = Choice::Get<int32_t>(1);
};

}  // namespace front
}  // namespace k3
