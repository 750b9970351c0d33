#pragma once

#include "twin/qualifiers.h"
#include "twin/units.h"

namespace AscendC {

enum class TPosition : uint8_t {
  GM,
  A1,
  A2,
  B1,
  B2,
  C1,
  C2,
  CO1,
  CO2,
  VECIN,
  VECOUT,
  VECCALC,
  C2PIPE2GM,
  LCM = VECCALC
};

enum class CacheMode : uint8_t { CACHE_MODE_DISABLE = 0, CACHE_MODE_NORMAL = 1, CACHE_MODE_PERSISTENT = 4 };
enum CacheRwMode { READ = 1, WRITE = 2, RW = 3 };

}  // namespace AscendC

namespace twin {

constexpr Space SpaceOf(AscendC::TPosition position) {
  constexpr Space kSpaces[] = {Space::kGm, Space::kL1,   Space::kL0A, Space::kL1, Space::kL0B,
                               Space::kL1, Space::kNone, Space::kL0C, Space::kGm, Space::kUb,
                               Space::kUb, Space::kUb,   Space::kNone};
  return kSpaces[static_cast<int>(position)];
}

template <typename T>
constexpr uint64_t kBitsOf = std::is_same_v<T, Int4> ? 4 : 8 * sizeof(T);

// What local and global tensors have in common.
template <typename T>
class Tensor {
 public:
  using PrimType = T;

  T GetValue(const uint64_t index) const {
    T value;
    ScalarLoad("GetValue", Shifted(index), &value);
    return value;
  }
  void SetValue(const uint64_t index, const T value) const {
    ScalarStore("SetValue", Shifted(index), &value);
  }

  const View& TwinView() const { return view_; }

 protected:
  View Shifted(uint64_t elements) const {
    View view = view_;
    view.address += kBitsOf<T> == 4 ? elements / 2 : elements * sizeof(T);
    return view;
  }

  View view_;
};

}  // namespace twin

namespace AscendC {

template <typename T>
class LocalTensor : public twin::Tensor<T> {
 public:
  LocalTensor() = default;
  LocalTensor(TPosition pos, uint32_t addr, uint32_t tileSize)
      : LocalTensor(twin::LocalView("LocalTensor", twin::SpaceOf(pos), twin::TypeOf<T>(), addr,
                                    tileSize * twin::kBitsOf<T> / 8)) {}
  explicit LocalTensor(const twin::View& view) {
    this->view_ = view;
    this->view_.type = twin::TypeOf<T>();
  }

  LocalTensor operator[](const uint32_t offset) const { return LocalTensor(this->Shifted(offset)); }
  uint32_t GetSize() const { return (this->view_.end - this->view_.address) * 8 / twin::kBitsOf<T>; }
  // Accesses are held to the new size.
  void SetSize(const uint32_t size) { this->view_.end = this->view_.address + size * twin::kBitsOf<T> / 8; }

  // Of what a kernel does through this pointer, the checks see only a vector function's loads and stores.
  uint64_t GetPhyAddr(const uint32_t offset = 0) const {
    return twin::HostAddress("GetPhyAddr", this->Shifted(offset));
  }
  // As in `dst = a - b`.
  template <typename Expression, typename = decltype(&Expression::Process)>
  void operator=(const Expression& expression) {
    expression.Process(*this);
  }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(this->view_);
  }
};

template <typename T>
class GlobalTensor : public twin::Tensor<T> {
 public:
  // The device only remembers the size. Accesses are held to the tensor that the address lies in.
  void SetGlobalBuffer(__gm__ T* buffer, uint64_t bufferSize = 0) {
    size_ = bufferSize;
    this->view_ = twin::GlobalView((T*)buffer, twin::TypeOf<T>());
  }

  // A hint changes no value, and the cost model takes none.
  template <CacheRwMode rwMode = CacheRwMode::RW>
  void SetL2CacheHint(CacheMode mode) {
    if (mode == CacheMode::CACHE_MODE_PERSISTENT)
      twin::Refuse("SetL2CacheHint", "no chip has CACHE_MODE_PERSISTENT yet");
  }

  GlobalTensor operator[](const uint64_t offset) const {
    GlobalTensor shifted = *this;
    shifted.view_ = this->Shifted(offset);
    return shifted;
  }

  const __gm__ T* GetPhyAddr() const { return GetPhyAddr(0); }
  __gm__ T* GetPhyAddr(const uint64_t offset) const {
    return reinterpret_cast<__gm__ T*>(this->Shifted(offset).address);
  }
  uint64_t GetSize() const { return size_; }

 private:
  uint64_t size_ = 0;
};

}  // namespace AscendC
