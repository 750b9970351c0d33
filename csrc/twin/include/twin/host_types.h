// Shapes, dtypes and attributes, as CANN's host libraries name them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <variant>
#include <vector>

namespace ge {

using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0;
constexpr graphStatus GRAPH_FAILED = 0xFFFFFFFF;
constexpr graphStatus GRAPH_PARAM_INVALID = 50331649;
constexpr int64_t UNKNOWN_DIM_NUM = -2;

enum DataType {
  DT_FLOAT = 0,
  DT_FLOAT16 = 1,
  DT_INT8 = 2,
  DT_INT32 = 3,
  DT_UINT8 = 4,
  DT_INT16 = 6,
  DT_UINT16 = 7,
  DT_UINT32 = 8,
  DT_INT64 = 9,
  DT_UINT64 = 10,
  DT_BOOL = 12,
  DT_BF16 = 27,
  DT_UNDEFINED = 28,
  DT_INT4 = 29,
  DT_FLOAT8_E5M2 = 35,
  DT_FLOAT8_E4M3FN = 36,
  DT_FLOAT8_E8M0 = 37
};
enum Format { FORMAT_ND = 2, FORMAT_FRACTAL_NZ = 29 };

inline int GetSizeByDataType(DataType type) {
  switch (type) {
    case DT_INT8:
    case DT_UINT8:
    case DT_BOOL:
    case DT_FLOAT8_E5M2:
    case DT_FLOAT8_E4M3FN:
    case DT_FLOAT8_E8M0:
      return 1;
    case DT_FLOAT16:
    case DT_BF16:
    case DT_INT16:
    case DT_UINT16:
      return 2;
    case DT_FLOAT:
    case DT_INT32:
    case DT_UINT32:
      return 4;
    case DT_INT64:
    case DT_UINT64:
      return 8;
    default:
      return -1;
  }
}

}  // namespace ge

namespace gert {

class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : dims_(dims) {}

  size_t GetDimNum() const { return dims_.size(); }
  int64_t GetDim(size_t index) const { return index < dims_.size() ? dims_[index] : INT64_MIN; }
  bool IsScalar() const { return dims_.empty(); }
  int64_t operator[](size_t index) const { return GetDim(index); }
  int64_t GetShapeSize() const {
    int64_t size = 1;
    for (int64_t dim : dims_) size *= dim;
    return size;
  }
  void SetDimNum(size_t count) { dims_.resize(count); }
  void SetDim(size_t index, int64_t value) { dims_.at(index) = value; }
  Shape& AppendDim(int64_t value) {
    dims_.push_back(value);
    return *this;
  }
  bool operator==(const Shape& other) const { return dims_ == other.dims_; }

 private:
  std::vector<int64_t> dims_;
};

class StorageShape {
 public:
  const Shape& GetOriginShape() const { return shape_; }
  const Shape& GetStorageShape() const { return shape_; }
  Shape& MutableStorageShape() { return shape_; }

 private:
  Shape shape_;
};

// Only a view has strides, and the twin takes none.
class Stride : private Shape {
 public:
  using Shape::GetDimNum;
  int64_t GetStride(size_t index) const { return GetDim(index); }
};

class CompileTimeTensorDesc {
 public:
  ge::DataType GetDataType() const { return type_; }
  void SetDataType(ge::DataType type) { type_ = type; }
  ge::Format GetStorageFormat() const { return ge::FORMAT_ND; }
  ge::Format GetOriginFormat() const { return ge::FORMAT_ND; }

 private:
  ge::DataType type_ = ge::DT_UNDEFINED;
};

class ContinuousVector {
 public:
  size_t GetSize() const { return size_; }
  const void* GetData() const { return bytes_.data(); }

 protected:
  size_t size_ = 0;
  std::vector<uint8_t> bytes_;
};

template <typename T>
class TypedContinuousVector : public ContinuousVector {
 public:
  explicit TypedContinuousVector(const std::vector<T>& values) {
    const auto* first = reinterpret_cast<const uint8_t*>(values.data());
    size_ = values.size();
    bytes_.assign(first, first + size_ * sizeof(T));
  }
  const T* GetData() const { return static_cast<const T*>(ContinuousVector::GetData()); }
};

}  // namespace gert

namespace twin {

using Attribute = std::variant<int64_t, float, bool, std::string, gert::TypedContinuousVector<int64_t>,
                               gert::TypedContinuousVector<uint8_t>>;

struct HostTensor {
  const gert::Shape& GetStorageShape() const { return shape.GetStorageShape(); }
  ge::DataType GetDataType() const { return description.GetDataType(); }
  // On a device, the host sees only the values of an input that is defined with ValueDepend.
  template <typename T>
  const T* GetData() const {
    return valueDepend ? reinterpret_cast<const T*>(data) : nullptr;
  }

  gert::StorageShape shape;
  gert::CompileTimeTensorDesc description;
  uint8_t* data = nullptr;
  bool valueDepend = false;
};

// Adds to the text that aclGetRecentErrMsg returns.
__attribute__((visibility("default"), format(printf, 1, 2))) void LogError(const char* format, ...);

}  // namespace twin
