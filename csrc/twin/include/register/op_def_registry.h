// Operator definitions. The twin holds each call to its operator's.
#pragma once

#include <deque>
#include <map>
#include <string_view>

#include "register/op_impl_registry.h"

namespace ops {

enum Option { IGNORE, OPTIONAL, REQUIRED };

class OpParamDef {
 public:
  OpParamDef& ParamType(Option value) { return option = value, *this; }
  // Entry i of every operand's list makes up combination i, for which CANN compiles one binary.
  OpParamDef& DataType(std::vector<ge::DataType> values) { return types = std::move(values), *this; }
  // Any of these goes with each combination.
  OpParamDef& DataTypeList(std::vector<ge::DataType> values) { return anyOf = true, DataType(values); }
  OpParamDef& Format(std::vector<ge::Format>) { return *this; }
  OpParamDef& FormatList(std::vector<ge::Format>) { return *this; }
  OpParamDef& UnknownShapeFormat(std::vector<ge::Format>) { return *this; }
  // The twin takes only dense tensors.
  OpParamDef& AutoContiguous() { return *this; }
  OpParamDef& IgnoreContiguous() { return *this; }
  OpParamDef& ValueDepend(Option) { return valueDepend = true, *this; }

  std::string name;
  Option option = REQUIRED;
  std::vector<ge::DataType> types = {};
  bool anyOf = false;
  bool valueDepend = false;
};

class OpAttrDef {
 public:
  OpAttrDef& AttrType(Option option) { return required = option == REQUIRED, *this; }
  OpAttrDef& Int(int64_t value = 0) { return Like(value); }
  OpAttrDef& Float(float value = 0) { return Like(value); }
  OpAttrDef& Bool(bool value = false) { return Like(value); }
  OpAttrDef& String(const char* value = "") { return Like(std::string(value)); }
  OpAttrDef& ListInt(std::vector<int64_t> value = {}) {
    return Like(gert::TypedContinuousVector(std::move(value)));
  }
  OpAttrDef& ListBool(std::vector<uint8_t> value = {}) {
    return Like(gert::TypedContinuousVector(std::move(value)));
  }

  std::string name;
  twin::Attribute example = {};  // the default, if it is optional
  bool required = true;

 private:
  OpAttrDef& Like(twin::Attribute value) { return example = std::move(value), *this; }
};

// Options of the vendor's graph compiler, of which only the kernel's file matters here.
class OpAICoreConfig {
 public:
  OpAICoreConfig& DynamicCompileStaticFlag(bool) { return *this; }
  OpAICoreConfig& DynamicFormatFlag(bool) { return *this; }
  OpAICoreConfig& DynamicRankSupportFlag(bool) { return *this; }
  OpAICoreConfig& DynamicShapeSupportFlag(bool) { return *this; }
  OpAICoreConfig& NeedCheckSupportFlag(bool) { return *this; }
  OpAICoreConfig& PrecisionReduceFlag(bool) { return *this; }
  OpAICoreConfig& ExtendCfgInfo(const char* key, const char* value) {
    if (std::string_view(key) == "opFile.value") file = value;
    return *this;
  }

  std::string file;
};

class OpAICoreDef {
 public:
  OpAICoreDef& SetTiling(ge::graphStatus (*function)(gert::TilingContext*)) {
    return tiling = function, *this;
  }
  OpAICoreDef& AddConfig(const char* chip) { return chips[chip], *this; }
  void AddConfig(const char* chip, OpAICoreConfig& config) { chips[chip] = config.file; }

  ge::graphStatus (*tiling)(gert::TilingContext*) = nullptr;
  // With the name of the kernel's file, if that is not the kernel's own.
  std::map<std::string, std::string> chips;
};

class OpDef {
 public:
  OpDef() = default;
  explicit OpDef(const char* type) { twin::ThisPackage().definitions[type] = this; }

  OpParamDef& Input(const char* name) { return inputs.emplace_back(OpParamDef{name}); }
  OpParamDef& Output(const char* name) { return outputs.emplace_back(OpParamDef{name}); }
  OpAttrDef& Attr(const char* name) { return attributes.emplace_back(OpAttrDef{name}); }
  OpAICoreDef& AICore() { return core; }
  OpDef& SetInferShape(ge::graphStatus (*function)(gert::InferShapeContext*)) {
    return inferShape = function, *this;
  }
  OpDef& SetInferDataType(ge::graphStatus (*function)(gert::InferDataTypeContext*)) {
    return inferType = function, *this;
  }

  std::deque<OpParamDef> inputs, outputs;
  std::deque<OpAttrDef> attributes;
  OpAICoreDef core;
  ge::graphStatus (*inferShape)(gert::InferShapeContext*) = nullptr;
  ge::graphStatus (*inferType)(gert::InferDataTypeContext*) = nullptr;
};

}  // namespace ops

namespace twin {

// An output that has an input's name is that input, updated in place.
inline std::optional<size_t> InPlaceInput(const ops::OpDef& definition, const ops::OpParamDef& output) {
  for (size_t i = 0; i < definition.inputs.size(); ++i) {
    if (definition.inputs[i].name == output.name) return i;
  }
  return std::nullopt;
}

}  // namespace twin

#define OP_ADD(Type) static const Type kTwinDefinitionOf##Type(#Type)
