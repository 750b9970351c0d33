// An array by address, whose pages are made on first use: one operand may reach across many allocations.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace twin::model {

template <typename T>
class Paged {
 public:
  explicit Paged(uint64_t size) : pages_(size / kPageSize + 1) {}

  T& operator[](uint64_t index) {
    std::unique_ptr<T[]>& page = pages_[index / kPageSize];
    if (!page) page = std::make_unique<T[]>(kPageSize);
    return page[index % kPageSize];
  }

 private:
  static constexpr uint64_t kPageSize = 1 << 16;
  std::vector<std::unique_ptr<T[]>> pages_;
};

}  // namespace twin::model
