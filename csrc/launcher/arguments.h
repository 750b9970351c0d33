// Python values as the arguments of an aclnn function.
#pragma once

#include <Python.h>

#include <vector>

#include "entry.h"
#include "library.h"

namespace k3 {

// Python's error is already set.
struct PythonError {};

template <typename T>
T Checked(T value) {
  if (PyErr_Occurred()) throw PythonError();
  return value;
}

// Owns what it makes, until the launch is over.
class Arguments {
 public:
  explicit Arguments(const Library& library) : library_(library) {}
  Arguments(const Arguments&) = delete;
  ~Arguments() {
    for (const aclTensor* tensor : tensors_) library_.destroyTensor(tensor);
    for (const aclIntArray* array : arrays_) library_.destroyIntArray(array);
  }

  void Add(Kind kind, PyObject* value) { values_.push_back(Convert(kind, value)); }
  const Argument* Data() const { return values_.data(); }

 private:
  Argument Convert(Kind kind, PyObject* value) {
    if (kind == kBool) return {.flag = Checked(PyObject_IsTrue(value)) != 0};
    if (kind == kInt) return {.integer = Checked(PyLong_AsLongLong(value))};
    if (kind == kFloat) return {.real = Checked(PyFloat_AsDouble(value))};
    if (kind == kIntArray) return {.array = Array(value)};
    return {.tensor = value == Py_None ? nullptr : Tensor(value)};
  }

  // CANN takes no empty array, so an empty tuple leaves the attribute out.
  const aclIntArray* Array(PyObject* tuple) {
    const std::vector<int64_t> values = Integers(tuple);
    if (values.empty()) return nullptr;
    const aclIntArray* array = library_.createIntArray(values.data(), values.size());
    library_.Check(array != nullptr, "aclCreateIntArray");
    return arrays_.emplace_back(array);
  }

  static std::vector<int64_t> Integers(PyObject* tuple) {
    std::vector<int64_t> values(Checked(PyTuple_Size(tuple)));
    for (size_t i = 0; i < values.size(); ++i) values[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    return Checked(values);
  }

  static int64_t Span(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
    int64_t span = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) span += (sizes[axis] - 1) * strides.at(axis);
    return span;
  }

  // A dense tensor is (address, aclDataType, sizes). With strides too, it is the flat storage that they
  // reach.
  aclTensor* Tensor(PyObject* tuple) {
    const auto item = [&](Py_ssize_t index) { return Checked(PyTuple_GetItem(tuple, index)); };
    void* address = Checked(PyLong_AsVoidPtr(item(0)));
    const auto type = static_cast<aclDataType>(Checked(PyLong_AsLong(item(1))));
    std::vector<int64_t> sizes = Integers(item(2));
    if (PyTuple_Size(tuple) > 3) sizes = {Span(sizes, Integers(item(3)))};
    std::vector<int64_t> strides(sizes.size(), 1);
    for (size_t axis = sizes.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * sizes[axis];
    aclTensor* tensor = library_.createTensor(sizes.data(), sizes.size(), type, strides.data(), 0,
                                              ACL_FORMAT_ND, sizes.data(), sizes.size(), address);
    library_.Check(tensor != nullptr, "aclCreateTensor");
    return tensors_.emplace_back(tensor);
  }

  const Library& library_;
  std::vector<Argument> values_;
  std::vector<aclTensor*> tensors_;
  std::vector<const aclIntArray*> arrays_;
};

}  // namespace k3
