// What shape inference and tiling see of a call.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "twin/host_types.h"

namespace fe {
class PlatFormInfos;
}

namespace gert {

using Tensor = twin::HostTensor;

struct AnchorInstanceInfo {
  size_t GetInstanceStart() const { return start; }
  size_t GetInstanceNum() const { return count; }

  size_t start, count;
};

class RuntimeAttrs {
 public:
  size_t GetAttrNum() const { return values.size(); }
  template <typename T>
  const T* GetAttrPointer(size_t index) const {
    if constexpr (std::is_same_v<T, char>) {
      return GetStr(index);
    } else if constexpr (std::is_same_v<T, ContinuousVector>) {
      const T* integers = GetListInt(index);
      return integers ? integers : GetAttrPointer<TypedContinuousVector<uint8_t>>(index);
    } else if constexpr (std::is_same_v<T, double>) {
      return doubles.contains(index) ? &doubles.at(index) : nullptr;
    } else {
      return index < values.size() ? std::get_if<T>(&values[index]) : nullptr;
    }
  }
  const int64_t* GetInt(size_t index) const { return GetAttrPointer<int64_t>(index); }
  const float* GetFloat(size_t index) const { return GetAttrPointer<float>(index); }
  const bool* GetBool(size_t index) const { return GetAttrPointer<bool>(index); }
  const char* GetStr(size_t index) const {
    const std::string* text = GetAttrPointer<std::string>(index);
    return text ? text->c_str() : nullptr;
  }
  const TypedContinuousVector<int64_t>* GetListInt(size_t index) const {
    return GetAttrPointer<TypedContinuousVector<int64_t>>(index);
  }

  std::vector<twin::Attribute> values;
  // Handwritten aclnn code may pass a float attribute as a double. A call without aclnn code offers both.
  std::map<size_t, double> doubles;
};

}  // namespace gert

namespace twin {

// A call's operands, by their place in the definition.
struct Node {
  std::string type;
  std::vector<std::optional<HostTensor>> inputs, outputs;
  gert::RuntimeAttrs attributes;
};

class NodeContext {
 public:
  explicit NodeContext(const Node& node) : node_(node) {}

  const char* GetNodeName() const { return node_.type.c_str(); }
  const char* GetNodeType() const { return node_.type.c_str(); }
  const gert::RuntimeAttrs* GetAttrs() const { return &node_.attributes; }
  const gert::CompileTimeTensorDesc* GetInputDesc(size_t index) const { return DescriptionOf(Given(index)); }
  const gert::CompileTimeTensorDesc* GetOptionalInputDesc(size_t index) const {
    return DescriptionOf(Input(index));
  }
  const gert::CompileTimeTensorDesc* GetOutputDesc(size_t index) const {
    return DescriptionOf(Output(index));
  }
  // Every output keeps its place, whether it is given or not.
  const gert::AnchorInstanceInfo* GetIrOutputInstanceInfo(size_t index) const {
    return index < node_.outputs.size() ? &(instances_[index] = {index, Output(index) != nullptr}) : nullptr;
  }
  const NodeContext* GetComputeNodeInfo() const { return this; }
  size_t GetInputsNum() const {
    size_t count = 0;
    while (Given(count)) ++count;
    return count;
  }
  size_t GetOutputsNum() const { return node_.outputs.size(); }

 protected:
  const HostTensor* Input(size_t index) const { return At(node_.inputs, index); }
  const HostTensor* Output(size_t index) const { return At(node_.outputs, index); }
  // As in CANN, a plain index counts only the inputs that were given.
  const HostTensor* Given(size_t index) const {
    for (const auto& input : node_.inputs) {
      if (input && index-- == 0) return &*input;
    }
    return nullptr;
  }

 private:
  static const HostTensor* At(const std::vector<std::optional<HostTensor>>& tensors, size_t index) {
    return index < tensors.size() && tensors[index] ? &*tensors[index] : nullptr;
  }
  static const gert::CompileTimeTensorDesc* DescriptionOf(const HostTensor* tensor) {
    return tensor ? &tensor->description : nullptr;
  }

  const Node& node_;
  mutable std::map<size_t, gert::AnchorInstanceInfo> instances_;
};

}  // namespace twin

namespace gert {

class InferShapeContext : public twin::NodeContext {
 public:
  explicit InferShapeContext(const twin::Node& node) : NodeContext(node), outputs_(node.outputs.size()) {}

  const Shape* GetInputShape(size_t index) const { return ShapeOf(Given(index)); }
  const Shape* GetOptionalInputShape(size_t index) const { return ShapeOf(Input(index)); }
  const Shape* GetRequiredInputShape(size_t index) const { return ShapeOf(Input(index)); }
  Shape* GetOutputShape(size_t index) { return index < outputs_.size() ? &outputs_[index] : nullptr; }

 private:
  static const Shape* ShapeOf(const twin::HostTensor* tensor) {
    return tensor ? &tensor->shape.GetStorageShape() : nullptr;
  }

  std::vector<Shape> outputs_;
};

class InferDataTypeContext : public twin::NodeContext {
 public:
  explicit InferDataTypeContext(const twin::Node& node)
      : NodeContext(node), outputs_(node.outputs.size(), ge::DT_UNDEFINED) {}

  ge::DataType GetInputDataType(size_t index) const {
    return Given(index) ? Given(index)->description.GetDataType() : ge::DT_UNDEFINED;
  }
  ge::DataType GetOutputDataType(size_t index) const { return outputs_.at(index); }
  ge::graphStatus SetOutputDataType(size_t index, ge::DataType type) {
    outputs_.at(index) = type;
    return ge::GRAPH_SUCCESS;
  }

 private:
  std::vector<ge::DataType> outputs_;
};

}  // namespace gert

namespace twin {

// What tiling decides.
struct Plan {
  std::vector<uint8_t> tilingData;
  std::vector<size_t> workspaces;
  uint64_t tilingKey = 0;
  uint32_t blocks = 0;
  uint32_t scheduleMode = 0;
};

}  // namespace twin

namespace gert {

// Not cleared on the device either, so a field that tiling forgets holds garbage.
class TilingData {
 public:
  explicit TilingData(std::vector<uint8_t>& bytes) : bytes_(bytes) { bytes_.assign(kCapacity, 0xFF); }

  void* GetData() { return bytes_.data(); }
  size_t GetCapacity() const { return kCapacity; }
  size_t GetDataSize() const { return size_; }
  void SetDataSize(size_t size) { size_ = size; }

 private:
  static constexpr size_t kCapacity = 64 * 1024;

  std::vector<uint8_t>& bytes_;
  size_t size_ = 0;
};

class TilingParseContext : public twin::NodeContext {
 public:
  TilingParseContext(const twin::Node& node, fe::PlatFormInfos& platform, void* compileInfo)
      : NodeContext(node), platform_(platform), compileInfo_(compileInfo) {}

  fe::PlatFormInfos* GetPlatformInfo() const { return &platform_; }
  template <typename T>
  T* GetCompiledInfo() {
    return static_cast<T*>(compileInfo_);
  }

 private:
  fe::PlatFormInfos& platform_;
  void* compileInfo_;
};

class TilingContext : public twin::NodeContext {
 public:
  TilingContext(const twin::Node& node, fe::PlatFormInfos& platform, const void* compileInfo,
                twin::Plan& plan)
      : NodeContext(node),
        platform_(platform),
        compileInfo_(compileInfo),
        plan_(plan),
        data_(plan.tilingData) {}

  const StorageShape* GetInputShape(size_t index) const { return ShapeOf(Given(index)); }
  const StorageShape* GetOptionalInputShape(size_t index) const { return ShapeOf(Input(index)); }
  const StorageShape* GetOutputShape(size_t index) const { return ShapeOf(Output(index)); }
  const Tensor* GetInputTensor(size_t index) const { return Given(index); }
  const Tensor* GetOptionalInputTensor(size_t index) const { return Input(index); }
  const Stride* GetInputStride(size_t) const { return nullptr; }
  const Stride* GetOutputStride(size_t) const { return nullptr; }
  fe::PlatFormInfos* GetPlatformInfo() const { return &platform_; }

  template <typename T = void>
  const T* GetCompileInfo() const {
    return static_cast<const T*>(compileInfo_);
  }

  TilingData* GetRawTilingData() { return &data_; }
  template <typename T>
  T* GetTilingData() {
    if (sizeof(T) > data_.GetCapacity()) return nullptr;
    data_.SetDataSize(sizeof(T));
    return static_cast<T*>(data_.GetData());
  }
  uint64_t GetTilingKey() const { return plan_.tilingKey; }
  size_t* GetWorkspaceSizes(size_t count) {
    plan_.workspaces.resize(count);
    return plan_.workspaces.data();
  }
  ge::graphStatus SetBlockDim(uint32_t blocks) { return Set(plan_.blocks, blocks); }
  ge::graphStatus SetTilingKey(uint64_t key) { return Set(plan_.tilingKey, key); }
  ge::graphStatus SetScheduleMode(uint32_t mode) { return Set(plan_.scheduleMode, mode); }

 private:
  static const StorageShape* ShapeOf(const twin::HostTensor* tensor) {
    return tensor ? &tensor->shape : nullptr;
  }
  template <typename T>
  static ge::graphStatus Set(T& field, T value) {
    field = value;
    return ge::GRAPH_SUCCESS;
  }

  fe::PlatFormInfos& platform_;
  const void* compileInfo_;
  twin::Plan& plan_;
  TilingData data_;
};

}  // namespace gert

namespace twin {

struct HostFunctions {
  ge::graphStatus (*inferShape)(gert::InferShapeContext*) = nullptr;
  ge::graphStatus (*inferType)(gert::InferDataTypeContext*) = nullptr;
  ge::graphStatus (*tiling)(gert::TilingContext*) = nullptr;
  ge::graphStatus (*parse)(gert::TilingParseContext*) = nullptr;
  std::shared_ptr<void> (*newCompileInfo)() = nullptr;
};

}  // namespace twin
