// Tensors one after another in a core's memory, for kernels that have no TPipe.
#pragma once

#include "ascendc/tensor.h"
#include "others/units.h"

namespace AscendC {

// The first six are in the order of twin::Space.
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF, MAX };

template <Hardware hard = Hardware::UB>
class LocalMemAllocator {
 public:
  LocalMemAllocator() { twin::ClaimMemory("LocalMemAllocator", kSpace, true); }
  LocalMemAllocator(const LocalMemAllocator&) = delete;
  ~LocalMemAllocator() { twin::ClaimMemory("LocalMemAllocator", kSpace, false); }

  uint32_t GetCurAddr() const { return head_; }

  // It adds no padding, so a tensor that ends inside a block spoils the next one.
  template <typename T>
  LocalTensor<T> Alloc(uint32_t tileSize) {
    const twin::View view =
        twin::LocalView("Alloc", kSpace, twin::TypeOf<T>(), head_, uint64_t{tileSize} * sizeof(T));
    head_ = view.end;
    return LocalTensor<T>(view);
  }
  template <TPosition pos, typename T>
  LocalTensor<T> Alloc(uint32_t tileSize) {
    static_assert(twin::SpaceOf(pos) == kSpace, "this position lies in another memory");
    return Alloc<T>(tileSize);
  }
  template <typename T, uint32_t tileSize>
  LocalTensor<T> Alloc() {
    return Alloc<T>(tileSize);
  }
  template <TPosition pos, typename T, uint32_t tileSize>
  LocalTensor<T> Alloc() {
    return Alloc<pos, T>(tileSize);
  }

 private:
  static constexpr twin::Space kSpace =
      hard < Hardware::BIAS ? static_cast<twin::Space>(hard) : twin::Space::kNone;

  uint32_t head_ = 0;
};

}  // namespace AscendC
